"""Finds the fastest algorithm at each message size, on the ranks of this job."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from hetps._bench.measure import TimingSettings, timings
from hetps._bench.workload import Case, bind_hetps
from hetps._comm.algorithms import registry
from hetps._comm.algorithms.collective import COLLECTIVES
from hetps._comm.communicator import Communicator
from hetps._comm.tuning import Band
from hetps._core.errors import HetpsError

_WORTH_A_SWITCH = 1.1  # Less than this is often noise.
_HOPELESS = 3.0
_BANDWIDTH_BYTES = 1 << 20


def race(comm: Communicator, cases: Sequence[Case]) -> Iterator[tuple[Case, dict[str, float]]]:
    """Yields each case with every algorithm's microseconds. Sizes must rise.

    An algorithm that is far behind at a large size is dropped from the larger ones.
    """
    gpus = comm._dispatcher.gpus
    names = registry.names(COLLECTIVES[cases[0].name], built_in=True, gpu=bool(gpus and gpus.nccl))
    for case in cases:
        binders = {name: partial(bind_hetps, comm, name) for name in names}
        if registry.DIRECT in names and comm._dispatcher.handshake.shares_memory and not gpus:
            # Only "auto" takes the extension's shortcut, and untuned it means "direct".
            binders[registry.DIRECT] = partial(bind_hetps, comm, "auto")
        result = timings(comm, case, binders, TimingSettings(seconds=0.05), in_place=False)
        if wrong := [name for name, timing in result.items() if timing.wrong]:
            raise HetpsError(
                f"{', '.join(wrong)} gave wrong results for {case.name}; nothing was saved."
            )
        times = {name: timing.time_us for name, timing in result.items()}
        yield case, times
        if case.size >= _BANDWIDTH_BYTES:
            names = [name for name in names if times[name] < _HOPELESS * min(times.values())]


def bands(times_by_size: dict[int, dict[str, float]]) -> list[Band]:
    """The sizes from which each algorithm is best. Each is the geometric mean of two measured."""
    result: list[Band] = []
    previous = 0
    for size, times in times_by_size.items():
        best = min(times, key=times.__getitem__)
        current = times.get(result[-1].algorithm, math.inf) if result else math.inf
        if current > _WORTH_A_SWITCH * times[best]:
            result.append(Band(math.isqrt(previous * size), best))
        previous = size
    return result
