"""Watches how much memory training has added to this rank's device."""

import time

from hetps._core.devices import Device

_SAMPLE_SECONDS, _WINDOW_SECONDS = 2e-3, 0.02


class MemoryMonitor:
    """Samples a device's memory in use, for the trace and for the run's peak."""

    def __init__(self, device: Device, already: int = 0) -> None:
        """`already` are bytes now in use that count as training's."""
        self._device, self._idle = device, device.used() - already
        self._start = self._sampled = self._reported = time.perf_counter()
        self._recent = self.peak = 0

    def sample(self) -> None:
        """Cheap enough to call between layers."""
        if (now := time.perf_counter()) - self._sampled > _SAMPLE_SECONDS:
            self._sampled, self._recent = now, max(self._recent, self._device.used() - self._idle)
            self.peak = max(self.peak, self._recent)

    def report(self) -> int | None:
        """The peak since the last report, if one is due. They grow rarer as the run goes on."""
        self.sample()
        window = max(_WINDOW_SECONDS, (self._sampled - self._start) / 200)
        if self._sampled - self._reported < window:
            return None
        most, self._recent, self._reported = self._recent, 0, self._sampled
        return most
