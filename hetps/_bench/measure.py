"""Times implementations of all-reduce in alternation, so that noise hits them all alike."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from hetps._collectives.algorithms import ALL_REDUCE
from hetps._collectives.communicator import Communicator
from hetps._collectives.reductions import OPS
from hetps._devices import Array, accumulator
from hetps._errors import InputError
from hetps._transport.world import load_mpi, world

IMPLEMENTATIONS = ("hetps", *ALL_REDUCE, "mpi")

_MIN_ROUNDS, _MAX_ROUNDS = 5, 200
_SECONDS_PER_SIZE = 0.3
_PERIOD = 251  # Of the test pattern: a prime, so that no misplaced chunk goes unseen.

Repeat = Callable[[int], None]
"""Makes a call that many times, in a loop as bare as a user's."""


@dataclass(frozen=True)
class Settings:
    implementations: Sequence[str]
    iterations: int
    warmup: int
    check: bool
    average: Callable[[list[float]], float]
    """Makes one time of the ranks' times."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    wrong: int | None


@dataclass(frozen=True)
class Row:
    count: int
    dtype: np.dtype[Any]
    op: str
    timings: dict[str, tuple[Timing, Timing]]
    """Per implementation: out of place, and in place."""

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize


def measure(
    comm: Communicator, settings: Settings, count: int, dtype: np.dtype[Any], op: str
) -> Row:
    x, out = np.empty(count, dtype), np.empty(count, dtype)
    timings: dict[str, list[Timing]] = {name: [] for name in settings.implementations}
    for source in (x, out):
        calls = {name: _bind(name, comm, source, out, op) for name in timings}
        wrong = {
            name: _count_wrong(comm, call, source, out, op) if settings.check else None
            for name, call in calls.items()
        }
        # Zeros stay zeros, where other values would overflow when reduced again and again.
        source.fill(0)
        for name, seconds in _time(calls, settings):
            timings[name].append(Timing(seconds, wrong[name]))
    return Row(count, dtype, op, {name: (pair[0], pair[1]) for name, pair in timings.items()})


def check_supported(implementations: Sequence[str], dtype: np.dtype[Any], op: str) -> None:
    if "mpi" in implementations and (accumulator(dtype) != dtype or op == "mean"):
        raise InputError(f"MPI has no {op} of {dtype}; leave mpi out of --impl.")


def _bind(name: str, comm: Communicator, x: Array, out: Array, op: str) -> Repeat:
    if name == "mpi":
        mpi = load_mpi()
        all_reduce, mpi_op = world().Allreduce, getattr(mpi, op.upper())
        # With the datatype given, mpi4py need not work it out on each call.
        datatype = mpi.Datatype.fromcode(x.dtype.char)
        source, target = mpi.IN_PLACE if x is out else (x, datatype), (out, datatype)

        def run(times: int) -> None:
            for _ in repeat(None, times):
                all_reduce(source, target, mpi_op)
    else:
        algorithm = "auto" if name == "hetps" else name

        def run(times: int) -> None:
            for _ in repeat(None, times):
                comm.all_reduce(x, op, out, algorithm)

    return run


def _pattern(rank: int, dtype: np.dtype[Any], op: str) -> Array:
    """Small whole numbers, whose reduction is exact in any order."""
    values = np.random.default_rng(rank).integers(0, 8, _PERIOD)
    if op == "prod":
        values = np.where(values == 0, 2, 1) if rank < 8 else np.where(values == 0, -1, 1)
    return values.astype(dtype)


def _count_wrong(comm: Communicator, call: Repeat, x: Array, out: Array, op: str) -> int:
    patterns = [_pattern(rank, x.dtype, op) for rank in range(comm.size)]
    wide = accumulator(x.dtype)
    expected = OPS[op].reduce(np.array(patterns, wide), dtype=wide)
    expected = (expected / comm.size if op == "mean" else expected).astype(x.dtype)
    out.fill(99)
    x[...] = np.resize(patterns[comm.rank], len(x))
    call(1)
    wrong = np.array([np.count_nonzero(out != np.resize(expected, len(out)))])
    world().Allreduce(load_mpi().IN_PLACE, wrong)
    return int(wrong[0])


def _time(calls: dict[str, Repeat], settings: Settings) -> Iterator[tuple[str, float]]:
    """The median, over rounds, of the seconds per call."""
    comm = world()
    samples: list[list[float]] = []
    for call in calls.values():
        call(settings.warmup)
    elapsed = 0.0
    while len(samples) < _MIN_ROUNDS or (
        elapsed < _SECONDS_PER_SIZE and len(samples) < _MAX_ROUNDS
    ):
        mine = np.empty(len(calls))
        for index, call in enumerate(calls.values()):
            call(1)  # Lines the ranks up more closely than a barrier of either library would.
            start = time.perf_counter()
            call(settings.iterations)
            mine[index] = (time.perf_counter() - start) / settings.iterations
        everyone = np.empty((comm.Get_size(), len(calls)))
        comm.Allgather(mine, everyone)
        samples.append([settings.average(times) for times in everyone.T.tolist()])
        elapsed += float(everyone.max(axis=0).sum()) * settings.iterations
    return zip(calls, map(statistics.median, zip(*samples, strict=True)), strict=True)
