"""Repeats one all-reduce for minutes, to catch rare wrong results and rare stalls."""

import time
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from hetps._bench.findings import Finding
from hetps._bench.workload import Case, Workload, bind_hetps
from hetps._comm.communicator import Communicator
from hetps._core.errors import count

_BATCH = 16  # Calls between two exchanges of times.


class Soak(msgspec.Struct):
    """A call's time is the longest that any rank spent in it."""

    size: int
    calls: int
    median_us: float
    p99_us: float
    worst_us: float
    last_rank: int
    """The rank that most often came last to the calls from the p99 up."""
    last_share: float
    wrong: list[int]
    """By rank, the number of calls with a wrong result."""

    def describe(self, hosts: Sequence[str]) -> str:
        return (
            f"{count(self.calls, 'all-reduce')} of {self.size:,} B took {self.median_us:,.0f} us "
            f"in the median, {self.p99_us:,.0f} at p99 and {self.worst_us:,.0f} at worst; "
            f"rank {self.last_rank} on {hosts[self.last_rank]} came last to "
            f"{self.last_share:.0%} of the slowest 1%"
        )

    def findings(self, hosts: Sequence[str]) -> Iterator[Finding]:
        if not (ranks := tuple(rank for rank, wrong in enumerate(self.wrong) if wrong)):
            return
        text = f"in the soak, up to {count(max(self.wrong), 'call')} gave a wrong result on "
        if len(ranks) == len(hosts):
            yield Finding("fault", f"{text}every rank, so its source cannot be told")
        else:
            names = ", ".join(f"rank {rank} on {hosts[rank]}" for rank in ranks[:12])
            yield Finding("fault", text + names, ranks)


def soak(comm: Communicator, case: Case, seconds: float) -> Soak:
    """All ranks must call it. Hosts' clocks differ, so whoever waited least is taken to be last."""
    work = Workload(case, comm.rank, in_place=False)
    (call, arguments), wrong = bind_hetps(comm, "auto", work), 0
    call(*arguments)
    longest, last, begun, elapsed = [], [], time.perf_counter(), 0.0
    while elapsed < seconds:
        mine = []
        for _ in range(_BATCH):
            work.reset()
            start = time.perf_counter()
            call(*arguments)
            mine.append(time.perf_counter() - start)
            wrong += bool(work.count_wrong())
        everyone = comm.all_gather(np.array([[time.perf_counter() - begun, *mine]]))
        elapsed = float(everyone[0, 0])
        longest.append(1e6 * everyone[:, 1:].max(axis=0))
        last.append(everyone[:, 1:].argmin(axis=0))
    times = np.concatenate(longest)
    median, p99, worst = np.percentile(times, [50, 99, 100], method="inverted_cdf").tolist()
    late = np.bincount(np.concatenate(last)[times >= p99])
    lateness = int(late.argmax()), float(late.max() / late.sum())
    wrongs = comm.all_gather(np.array([wrong])).tolist()
    return Soak(case.size, len(times), median, p99, worst, *lateness, wrongs)
