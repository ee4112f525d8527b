"""The parts of a simulated network: a virtual clock, and links with a shared bandwidth."""

import heapq
import itertools
from collections.abc import Callable

Event = Callable[[], None]


class VirtualClock:
    """Simulated time, which jumps from one scheduled event to the next."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Event]] = []
        self._order = itertools.count()

    def after(self, seconds: float, event: Event) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event))

    def tick(self, until: float) -> bool:
        """Goes to the next event and runs it, unless there is none by `until`."""
        if not self._events or self._events[0][0] > until:
            return False
        self.now, _, event = heapq.heappop(self._events)
        event()
        return True


class SharedLink:
    """A link that gives each transfer in progress, or *flow*, an equal share of its bandwidth.

    All flows advance alike, so one count of bytes stands for them all: a flow ends when the count
    has risen by its size. Starting or ending one then costs log(flows), not a pass over the others.
    """

    def __init__(self, clock: VirtualClock, bandwidth: float) -> None:
        self._clock, self.bandwidth = clock, bandwidth
        self._count = self._counted_at = 0.0
        self._flows: list[tuple[float, int, Event]] = []
        self._changes = 0
        self.busy_seconds = 0.0

    def carry(self, nbytes: float, passed: Event) -> None:
        """Starts a flow, and calls `passed` when its last byte is through."""
        self._catch_up()
        heapq.heappush(self._flows, (self._count + nbytes, self._changes, passed))
        self._await_the_first()

    def _catch_up(self) -> None:
        if self._flows:
            seconds = self._clock.now - self._counted_at
            self._count += seconds * self.bandwidth / len(self._flows)
            self.busy_seconds += seconds
        self._counted_at = self._clock.now

    def _await_the_first(self) -> None:
        self._changes = change = self._changes + 1

        def end() -> None:
            if change == self._changes:  # Else another flow has come since, and moved the end.
                self._catch_up()
                passed = heapq.heappop(self._flows)[2]
                self._await_the_first()
                passed()

        if self._flows:
            left = max(0.0, self._flows[0][0] - self._count)
            self._clock.after(left * len(self._flows) / self.bandwidth, end)
