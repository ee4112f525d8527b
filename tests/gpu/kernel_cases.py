"""Checks the kernel against NumPy, with all ranks in one launch. It runs on a GPU or the stand-in.

python tests/gpu/kernel_cases.py [SLOT_BYTES] [FAULT]

It is a program of its own, so that it can run under ThreadSanitizer.
"""

import sys
from itertools import cycle
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "tests"), str(ROOT / "benchmarks")]

import one_gpu  # noqa: E402

from hetps._comm.algorithms import registry  # noqa: E402
from hetps._comm.algorithms.collective import COLLECTIVES, Team  # noqa: E402
from hetps._comm.backends.gpu import executor  # noqa: E402
from hetps._comm.backends.gpu.primitives import IN_FLIGHT  # noqa: E402
from hetps._comm.call import ArraySpec, Call, agree_on  # noqa: E402
from hetps._core.devices import gpu, to_host  # noqa: E402

from arrays import GPU_CASES, inputs, outcome  # noqa: E402

RANKS, CHANNELS, MARGIN, UNTOUCHED = range(2, 9), 2, 16, 77
FAULTS = {
    "no release": ("store_release(channel.operands", "store_relaxed(channel.operands"),
    "no acquire": ("load_acquire(flag) + lead", "load_relaxed(flag) + lead"),
    "no barrier": ("op);\n    __syncthreads();", "op);"),
    "no flag": ("if (channel.operands[index].flag)", "if (false)"),
    "no wait for a free slot": ("sends ? SLOTS : 0", "sends ? 1000 : 0"),
}


def tasks_of(name, op, dtype, ranks, rows, root=0):
    op, root = op if COLLECTIVES[name].reduces else None, root * COLLECTIVES[name].rooted
    call = Call(name, op, root, x=ArraySpec(np.dtype(dtype).name, (rows,), True))
    return [agree_on(call, Team(rank, ranks, root, (0,) * ranks)).task for rank in range(ranks)]


def edges(dtype, slot_bytes):
    """Lengths of a chunk: a vector, a slice, those in flight, all channels, a second round."""
    size = np.dtype(dtype).itemsize
    size = 4 if size == 2 and np.dtype(dtype).kind not in "iu" else size
    slices = (1, IN_FLIGHT, IN_FLIGHT * CHANNELS, IN_FLIGHT * CHANNELS + 1)
    return [0, 16 // size, *(n * slot_bytes // size for n in slices)]


def cases(slot_bytes):
    """The collective, algorithm, op, dtype, ranks and length of each."""
    for ranks, dtype in zip([*RANKS, *RANKS[:3]], cycle(["f4", "f2", "i1", "c16"]), strict=False):
        for edge in edges(dtype, slot_bytes):
            for length in range(max(0, ranks * edge - 1), ranks * edge + 2):
                yield "all_reduce", "ring", "sum", dtype, ranks, length
            yield "all_reduce", "direct", "sum", dtype, ranks, edge + 1
    turns = zip(cycle(RANKS), cycle([1, 2, 3, 4, 5]), cycle([-1, 0, 1]), cycle(["ring", "direct"]))
    for (op, dtype), (ranks, edge, step, algorithm) in zip(GPU_CASES, turns, strict=False):
        yield (
            "all_reduce",
            algorithm,
            op,
            dtype,
            ranks,
            ranks * edges(dtype, slot_bytes)[edge] + step,
        )
    dtypes = cycle(["f4", "f2", "c16", "f4", "f8"])
    for name, kind in COLLECTIVES.items():
        for algorithm in (each for each in registry.names(kind) if each != registry.MPI):
            for dtype, (ranks, edge, step, _) in zip(dtypes, [next(turns), next(turns)]):  # noqa: B905
                length = ranks * edges(dtype, slot_bytes)[edge] + step
                yield name, algorithm, "mean", dtype, ranks, length


def check(everyone, timeout, number, name, algorithm, op, dtype, ranks, length):
    """Successive cases differ in their root, their alignment, and whether they are in place."""
    device, kind, root = everyone.device, COLLECTIVES[name], number % ranks
    tasks, arrays = tasks_of(name, op, dtype, ranks, length, root), inputs([length] * ranks, dtype)
    shift, in_place = MARGIN + (number % 5 == 4), number % 3 == 2 and name != "all_to_all"
    xs, outs, memories, expected = [], [], [], []
    for rank, task in enumerate(tasks):
        result = outcome(name, arrays, rank, op, root)
        result = np.empty(0, dtype) if result is None else result
        given = arrays[rank] if kind.has.of(task.team, 1) else arrays[rank][:0]
        before = np.full(2 * (sum(task.lengths) + 2 * MARGIN), UNTOUCHED, dtype)
        starts = [shift, len(before) // 2 // MARGIN * MARGIN + MARGIN]
        if in_place:
            starts = [shift + span.start for span in task.places[:2]]
        x, out = (slice(at, at + len(a)) for at, a in zip(starts, (given, result), strict=True))
        before[x] = given
        memories.append(device.put(before))
        xs.append(memories[-1][x])
        outs.append(memories[-1][out])
        expected.append(before.copy())
        expected[-1][out] = result
    launch = everyone.bind(algorithm, tasks, xs, outs, timeout)
    launch()
    for rank, memory in enumerate(memories):
        if (to_host(memory) != expected[rank]).any():
            sys.exit(f"wrong on rank {rank}: {name, algorithm, op, dtype, ranks, length, number}")


def main(slot_bytes=512, fault=None):
    device, slot_bytes = gpu(), int(slot_bytes)
    todo = list(cases(slot_bytes))[:: 1 if slot_bytes < 4096 else 11]  # Long ones take a while.
    if fault:
        todo = [
            (name, "ring", "sum", "f4", 3, 60 * slot_bytes) for name in ("all_reduce", "reduce")
        ]
    tasks = (tasks_of(name, op, dtype, 2, 2)[0] for name, _, op, dtype, *_ in todo)
    code = one_gpu.source(variants := sorted({*map(executor.variant_for, tasks)}))
    if fault in FAULTS:
        assert code.count(FAULTS[fault][0]) == 1
        code = code.replace(*FAULTS[fault])
    module = one_gpu.module(device, code)
    teams = {
        n: one_gpu.AllRanks(device, module, executor.Fifos(n, CHANNELS, slot_bytes)) for n in RANKS
    }
    for number, case in enumerate(todo):
        check(teams[case[4]], 0.1 if fault == "no flag" else 60, number, *case)
    print(f"{len(todo)} collectives on {len(variants)} variants of the kernel equal NumPy's")


if __name__ == "__main__":
    main(*sys.argv[1:])
