"""Sets up one benchmark case: its buffers, each implementation's call, and the right answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetps._bench.results import Row, Timing
from hetps._comm.algorithms.collective import COLLECTIVES, Distribution
from hetps._comm.algorithms.reductions import OPS
from hetps._comm.backends.gpu import nccl
from hetps._comm.call import Call, agree_on
from hetps._comm.communicator import Communicator
from hetps._comm.operands import form_of
from hetps._comm.transport.world import load_mpi, world
from hetps._core.devices import HOST, Array, Device, accumulator, to_host

SENDRECV = "sendrecv"
TUNABLE = tuple(name for name, kind in COLLECTIVES.items() if not kind.is_scan)
NAMES = (*TUNABLE, SENDRECV)
TYPE_NAMES = {"float32": "float", "float64": "double", "float16": "half"}
OP_NAMES = {"mean": "avg"}

_PERIOD = 251  # Of the test pattern: a prime, so that no misplaced piece goes unseen.
_BLOCK_BYTES = 16

Bound = tuple[Callable[..., object], tuple[Any, ...]]
"""A function and its arguments, kept apart so that no wrapper's time is measured."""


@dataclass(frozen=True)
class Case:
    """One collective to time, at one size, dtype, op and root."""

    name: str
    count: int
    """Elements in one rank's block where a buffer is cut per rank, and else in the buffer."""
    dtype: np.dtype[Any]
    op: str | None
    root: int
    ranks: int
    device: Device = HOST
    offset: int = 0
    """The elements by which the buffers are misaligned."""

    @property
    def size(self) -> int:
        """The bytes in the whole buffer, as nccl-tests counts them."""
        return self.count * self.dtype.itemsize * (self.ranks if is_cut(self.name) else 1)

    def row(self, *timings: Timing) -> Row:
        """Its line of the table, in nccl-tests' words."""
        dtype, op = TYPE_NAMES.get(self.dtype.name, self.dtype.name), OP_NAMES.get(self.op or "")
        is_rooted = self.name != SENDRECV and COLLECTIVES[self.name].rooted
        return Row(
            self.size, self.count, dtype, op or self.op, self.root if is_rooted else -1, *timings
        )


def is_cut(name: str) -> bool:
    """Whether the collective's buffer has one block for each rank."""
    return name != SENDRECV and COLLECTIVES[name].chunks(2) is not None


def count_for(name: str, size: int, itemsize: int, ranks: int) -> int:
    """The `Case.count` for a buffer of at most `size` bytes."""
    block = size // ranks // _BLOCK_BYTES * _BLOCK_BYTES if is_cut(name) else size
    return block // itemsize


class Workload:
    """One rank's input `x` and output `out` for a case. `gets` is whether it has a result.

    In place, the smaller buffer is this rank's block of the larger, as in NCCL.
    """

    def __init__(self, case: Case, rank: int, in_place: bool) -> None:
        self.case, self.rank, self.in_place = case, rank, in_place
        kind, whole = COLLECTIVES.get(case.name), case.size // case.dtype.itemsize
        own = slice(rank * case.count, (rank + 1) * case.count)
        x_part = own if kind and kind.has is Distribution.OWN else slice(None)
        out_part = own if kind and kind.wants is Distribution.OWN else slice(None)
        buffers = [case.device.empty(case.offset + whole, case.dtype) for _ in range(2 - in_place)]
        first, second = (buffers[n][case.offset :] for n in (0, -1))
        self.x = first[x_part]
        self.out = self.x if in_place and x_part == out_part else second[out_part]
        self.gets = not kind or kind.wants is not Distribution.ALL_ON_ROOT or rank == case.root
        self.reset()
        if in_place and case.op:
            first.fill(0)  # Other values would overflow, being reduced again and again.
            case.device.finish()

    def reset(self) -> None:
        """Fills the input with this rank's test pattern, and the output with a wrong value."""
        self.out.fill(99)
        self.x[...] = self.case.device.put(self._repeated(self._pattern(self.rank), 0, len(self.x)))
        self.case.device.finish()

    def count_wrong(self) -> int:
        """The number of wrong elements in `out`, after `reset` and one call."""
        case, rank, wrong = self.case, self.rank, 0
        cut_x = case.name in ("scatter", "reduce_scatter", "all_to_all")
        if case.op:
            dtype = accumulator(case.dtype)
            patterns = np.array([self._pattern(each) for each in range(case.ranks)], dtype)
            total = OPS[case.op].reduce(patterns, dtype=dtype)
            blocks = [(total / case.ranks if case.op == "mean" else total).astype(case.dtype)]
        elif len(self.out) > case.count:
            blocks = [self._pattern(each) for each in range(case.ranks)]
        else:
            sender = (rank - 1) % case.ranks if case.name == SENDRECV else case.root
            blocks = [self._pattern(sender)]
        for block, pattern in zip(np.split(to_host(self.out), len(blocks)), blocks, strict=True):
            expected = self._repeated(pattern, rank * case.count if cut_x else 0, case.count)
            wrong += int(np.count_nonzero(block != expected))
        return wrong if self.gets else 0

    def _pattern(self, rank: int) -> Array:
        """Small whole numbers, whose reduction is exact in any order."""
        values = np.random.default_rng(rank).integers(0, 8, _PERIOD)
        if self.case.op == "prod":
            values = np.where(values, 1, 2 if rank < 6 else -1)
        return values.astype(self.case.dtype)

    @staticmethod
    def _repeated(pattern: Array, start: int, count: int) -> Array:
        return np.tile(np.roll(pattern, -start), count // _PERIOD + 1)[:count]


def bind_hetps(comm: Communicator, algorithm: str, work: Workload) -> Bound:
    case, x, out = work.case, work.x, work.out
    if case.name == SENDRECV:
        return comm.sendrecv, (x, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, out)
    kind = COLLECTIVES[case.name]
    settings = [case.op] * kind.reduces + [case.root] * kind.rooted
    axes = [0, 0] * (kind.has is Distribution.ROW)
    return getattr(comm, case.name), (x, *settings, *axes, out, algorithm)


def lacks(implementation: str, case: Case) -> str | None:
    """Why MPI or NCCL cannot run a case, or None if it can."""
    if implementation != "mpi":
        return nccl.lacks(case.op, case.dtype.name) if implementation == "nccl" else None
    if case.op and (accumulator(case.dtype) != case.dtype or case.op == "mean"):
        return f"MPI has no {case.op} of {case.dtype}"
    return f"not every MPI can count to {case.count}" if case.count >= 2**31 else None


def bind_mpi(communicator: Communicator, work: Workload) -> Bound:
    mpi, comm, case, root = load_mpi(), world(), work.case, work.case.root
    # With the datatype given, mpi4py need not work it out on each call.
    plain = case.dtype if case.op else np.dtype(f"u{case.dtype.itemsize}")
    x, out = ((a.view(plain), mpi.Datatype.fromcode(plain.char)) for a in (work.x, work.out))
    op = getattr(mpi, (case.op or "sum").upper())
    source = mpi.IN_PLACE if work.in_place and work.gets else x
    match case.name:
        case "all_reduce":
            return comm.Allreduce, (source, out, op)
        case "reduce":
            return comm.Reduce, (source, out if work.gets else None, op, root)
        case "reduce_scatter" if work.in_place:
            work.out = work.x[: case.count]  # MPI leaves the result at the front.
            return comm.Reduce_scatter_block, (source, x, op)
        case "reduce_scatter":
            return comm.Reduce_scatter_block, (x, out, op)
        case "broadcast":
            # MPI has only the in-place form, so its root is spared the copy from x to out.
            work.gets = work.rank != root
            return comm.Bcast, (out if work.gets else x, root)
        case "scatter":
            return comm.Scatter, (x, source if work.in_place and work.rank == root else out, root)
        case "gather":
            return comm.Gather, (source, out, root)
        case "all_gather":
            return comm.Allgather, (source, out)
        case "all_to_all":
            return comm.Alltoall, (source, out)
    right, left = (work.rank + 1) % case.ranks, (work.rank - 1) % case.ranks
    if work.in_place:
        return comm.Sendrecv_replace, (x, right, 0, left, 0)
    return comm.Sendrecv, (x, right, 0, out, left, 0)


def bind_nccl(comm: Communicator, work: Workload) -> Bound:
    """NCCL's bare call. It waits for the stream whenever a call of hetps would."""
    case, gpus, kind = work.case, comm._dispatcher.gpus, COLLECTIVES[work.case.name]
    assert gpus
    assert gpus.nccl
    call = Call(case.name, case.op, case.root, x=form_of(work.x))
    task = agree_on(call, comm._dispatcher.team._replace(root=case.root)).task
    # NCCL has no all-to-all in place, so its users copy first.
    x = work.x.copy() if work.in_place and kind.has is Distribution.ROW else work.x
    queue, copies = gpus.nccl.bind(task, x, work.out, "AVG"), x is not work.x

    def run() -> None:
        if copies:
            x[...] = work.x
        queue()
        comm._dispatcher.settle(gpus.device)

    return run, ()


PEERS: dict[str, Callable[[Communicator, Workload], Bound]] = {"mpi": bind_mpi, "nccl": bind_nccl}
"""The implementations that are not hetps's."""
