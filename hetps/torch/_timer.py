"""Measures how long a worker takes for a step when it waits for nobody."""

import statistics
from collections import deque
from time import perf_counter

import torch

_REMEMBERED = 1000


class StepTimer:
    """Times the script's own work, from the end of one step until it asks for the next."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._times: deque[float] = deque(maxlen=_REMEMBERED)

    def start(self) -> None:
        self._started = perf_counter()

    def stop(self, device: torch.device) -> None:
        if self._started is not None:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
            self._times.append(perf_counter() - self._started)
            self._started = None

    def take(self) -> float | None:
        """The typical seconds since the last call. As a median, it leaves out rare evaluations."""
        times, self._times, self._started = self._times, deque(maxlen=_REMEMBERED), None
        return statistics.median(times) if times else None
