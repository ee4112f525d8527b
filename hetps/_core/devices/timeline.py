"""Tells when a GPU came to a point in its stream, on the host's clock and without waiting."""

from collections import deque
from collections.abc import Callable
from typing import Any

from hetps._core.devices.cuda import Gpu


class Timestamp:
    """A CUDA event. `seconds` is None until its timeline knows when the GPU reached it."""

    def __init__(self, event: Any, queued: float) -> None:
        self.event, self.queued = event, queued
        self.seconds: float | None = None


class GpuTimeline:
    """Records events on the current stream, and converts their times to those of `now`.

    CUDA gives only the time between two events. An event is reached no sooner than it is queued,
    and an idle GPU reaches it at once, which ties the two clocks together whenever the GPU waits.
    """

    def __init__(self, device: Gpu, now: Callable[[], float]) -> None:
        self._device, self._now = device, now
        self._pending: deque[Timestamp] = deque()
        self._last: Timestamp | None = None

    def stamp(self) -> Timestamp:
        self._pending.append(stamp := Timestamp(self._device.mark(timed=True), self._now()))
        return stamp

    def update(self, wait: bool = False) -> None:
        """Fills in the timestamps that the GPU has reached, or with `wait` all of them."""
        if wait and self._pending:
            self._pending[-1].event.synchronize()
        while self._pending and self._device.reached(self._pending[0].event):
            stamp, last = self._pending.popleft(), self._last
            stamp.seconds = stamp.queued
            if last and last.seconds is not None:
                by_the_gpu = last.seconds + self._device.between(last.event, stamp.event)
                stamp.seconds = min(max(stamp.queued, by_the_gpu), self._now())
            self._last = stamp
