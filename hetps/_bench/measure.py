"""Times implementations in alternation, so that noise hits them all alike."""

import copy
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import repeat

import numpy as np

from hetps._bench.results import CallTimes, Row, Timing
from hetps._bench.workload import Bound, Case, Workload
from hetps._comm.communicator import Communicator
from hetps._core.devices import HOST

_ITERATIONS, _WARMUP = 20, 5
_SECONDS_PER_TIMING = 0.02
_MIN_ROUNDS, _MAX_ROUNDS = 5, 200

Binder = Callable[[Workload], Bound]


@dataclass(frozen=True)
class TimingSettings:
    """How often to call each implementation, and how to combine the ranks' times."""

    iterations: int | None = None
    """Calls per timing. None is 20, or fewer if they are slow. The warm-up's default is alike."""
    warmup: int | None = None
    check: bool = True
    average: Callable[[list[float]], float] = statistics.fmean
    """Combines the ranks' times into one."""
    seconds: float = 0.3
    """Rounds go on until they have taken this long."""
    blocking: bool = False
    """Whether to wait for the GPU after each call, and not only after all of a timing's."""
    is_cputime: bool = False
    """Whether a timing ends when its calls are queued."""
    skipped_calls: int | None = None
    """If set, each call is also timed alone, and so many first ones are left out."""


def measure(
    comm: Communicator,
    case: Case,
    binders: Mapping[str, Binder],
    settings: TimingSettings,
) -> dict[str, Row]:
    """Each implementation's row for a case, timed both out of place and in place."""
    apart, in_place = (timings(comm, case, binders, settings, place) for place in (False, True))
    return {name: case.row(apart[name], in_place[name]) for name in binders}


def timings(
    comm: Communicator,
    case: Case,
    binders: Mapping[str, Binder],
    settings: TimingSettings,
    in_place: bool,
) -> dict[str, Timing]:
    """Times each implementation on the same buffers, and then checks its result."""
    # The copies share their buffers, but a binder may move its own `out`.
    shared = Workload(case, comm.rank, in_place)
    workloads = {name: copy.copy(shared) for name in binders}
    calls = {name: bind(workloads[name]) for name, bind in binders.items()}
    result = dict(zip(calls, alternate(comm, list(calls.values()), settings), strict=True))
    for name, call in calls.items() if settings.skipped_calls is not None else ():
        result[name].each_call = _each_call(comm, settings, call)
    # After the timing, so that the path that was timed is the one that is checked.
    for name, call in calls.items() if settings.check else ():
        shared.reset()
        _seconds(comm, settings, call, 1)
        result[name].wrong = int(comm.all_reduce(np.array(workloads[name].count_wrong())))
    return result


def alternate(comm: Communicator, calls: list[Bound], settings: TimingSettings) -> list[Timing]:
    """Warms up the calls, and times them in turn for several rounds. All ranks must call it."""
    counts, seconds = [], partial(_seconds, comm, settings)
    for call in calls:
        seconds(call, 1)
        comm.barrier()
        slowest = float(comm.all_reduce(np.array(seconds(call, 1)), "max"))
        affordable = max(1, int(_SECONDS_PER_TIMING / slowest))
        seconds(call, min(_WARMUP, affordable - 1) if settings.warmup is None else settings.warmup)
        counts.append(settings.iterations or min(_ITERATIONS, affordable))

    rounds: list[list[float]] = []
    elapsed = 0.0
    while len(rounds) < _MIN_ROUNDS or (elapsed < settings.seconds and len(rounds) < _MAX_ROUNDS):
        mine = []
        for call, count in zip(calls, counts, strict=True):
            if count > 1:
                seconds(call, 1)  # Gives the caches back to this implementation.
            comm.barrier()
            mine.append(seconds(call, count) / count)
        everyone = comm.all_gather(np.array([mine]))
        rounds.append([1e6 * settings.average(times) for times in everyone.T.tolist()])
        elapsed += float(everyone.max(axis=0) @ counts)
    quartiles = np.percentile(rounds, [25, 50, 75], axis=0).T.tolist()
    return [
        Timing(median, (low, high), iterations=count)
        for (low, median, high), count in zip(quartiles, counts, strict=True)
    ]


def _each_call(comm: Communicator, settings: TimingSettings, call: Bound) -> CallTimes:
    comm.barrier()
    mine = [
        1e6 * _seconds(comm, settings, call, 1) for _ in range(settings.iterations or _ITERATIONS)
    ]
    times, skipped = comm.all_reduce(np.array(mine), "max"), settings.skipped_calls or 0
    kept = times[skipped:]
    p50, p95, p99 = np.percentile(kept, [50, 95, 99], method="inverted_cdf").tolist()
    least, most, mean, deviation = (float(f(kept)) for f in (min, max, np.mean, np.std))
    spread = deviation, 100 * deviation / mean
    return CallTimes(skipped, least, most, mean, p50, p95, p99, *spread, times.tolist())


def _seconds(comm: Communicator, settings: TimingSettings, call: Bound, times: int) -> float:
    (function, arguments), gpus = call, comm._dispatcher.gpus
    finish = gpus.device.finish if gpus else HOST.finish
    with nullcontext() if settings.blocking else comm.stream_ordered():
        start = time.perf_counter()
        for _ in repeat(None, times):
            function(*arguments)
        queued = time.perf_counter()
        finish()
        return (queued if settings.is_cputime else time.perf_counter()) - start
