"""The sizes, types, ops and roots that the flags ask for."""

import argparse
from collections.abc import Sequence
from itertools import accumulate, product, repeat, takewhile

from hetps._bench.workload import OP_NAMES, TYPE_NAMES, Case, count_for, lacks
from hetps._comm.algorithms.collective import COLLECTIVES
from hetps._comm.algorithms.reductions import reduction
from hetps._core.devices import HOST, Device, dtype_named
from hetps._core.errors import HetpsError, InputError

_INTEGERS = ("int8", "uint8", "int32", "uint32", "int64", "uint64")
_DTYPES = (*_INTEGERS, "float16", "bfloat16", "float32", "float64")
TYPES = {TYPE_NAMES.get(name, name): name for name in _DTYPES} | {name: name for name in _DTYPES}
OPS = {OP_NAMES.get(name, name): name for name in ("sum", "prod", "min", "max", "mean")}

_MOST_SIZES = 100_000
_MOST_BYTES = 1 << 40


def sizes(args: argparse.Namespace, factor: int = 4, most: int = 32 << 20) -> Sequence[int]:
    """`factor` and `most` are the defaults of -f and -e."""
    least = args.minbytes if args.minbytes is not None else min(8, args.maxbytes or 8)
    most = args.maxbytes if args.maxbytes is not None else max(most, least)
    if not least <= most <= _MOST_BYTES:
        raise InputError(f"-b is {least} and -e is {most}; they must rise, to 1024G at most.")
    # As in nccl-tests, a factor of 1 means steps, of 1M unless -i says otherwise.
    if args.stepfactor == 1 or (args.stepbytes and not args.stepfactor):
        steps = range(least, most + 1, args.stepbytes or 1 << 20)
        if len(steps) > _MOST_SIZES:
            raise InputError(f"that is {len(steps):,} sizes; give a larger -i, or use -f.")
        return steps
    growing = accumulate(
        repeat(args.stepfactor or factor), lambda n, f: max(1, n * f), initial=least
    )
    return list(takewhile(lambda size: size <= most, growing))


def cases(
    args: argparse.Namespace,
    name: str,
    ranks: int,
    peers: Sequence[str] = (),
    device: Device = HOST,
    **defaults: int,
) -> tuple[list[Case], list[str]]:
    """The cases that can be run, and the reasons why the others cannot."""
    kind = COLLECTIVES.get(name)
    dtypes = _DTYPES if args.datatype == "all" else [TYPES[args.datatype]]
    ops = OPS.values() if args.op == "all" else [OPS[args.op]]
    roots = _roots(args.root, ranks) if kind and kind.rooted else [0]
    reducing = ops if kind and kind.reduces else [None]
    found, reasons = [], []
    for dtype, op, root, size in product(
        map(dtype_named, dtypes), reducing, roots, sizes(args, **defaults)
    ):
        count = count_for(name, size, dtype.itemsize, ranks)
        case = Case(name, count, dtype, op, root, ranks, device, args.unalign or 0)
        try:
            reduction(op or "sum", dtype)
        except HetpsError:
            reasons.append(f"there is no {op} of {dtype}")
            continue
        if not case.count:
            reasons.append(
                f"{size} B is less than one element, or 16 bytes per rank where it is cut"
            )
        elif peer := next((peer for peer in peers if lacks(peer, case)), None):
            reasons.append(f"{lacks(peer, case)}; leave {peer} out of --impl")
        else:
            found.append(case)
    if not found:
        raise InputError(f"there is nothing to time: {reasons[-1]}.")
    return list(dict.fromkeys(found)), list(dict.fromkeys(reasons))


def _roots(text: str, ranks: int) -> Sequence[int]:
    if text in ("all", "-1"):
        return range(ranks)
    if not text.isdecimal() or int(text) >= ranks:
        raise InputError(f"-r must be a rank from 0 to {ranks - 1}, or all; not {text!r}.")
    return [int(text)]
