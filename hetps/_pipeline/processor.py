"""Runs a rank's computations, and makes them take as long as on the device that it stands for."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable
from functools import cache
from typing import TypeVar

from hetps._comm.transport.base import Transport
from hetps._core.devices import HOST, Device
from hetps._model.costs import OpCost

T = TypeVar("T")

_MOST_CREDIT_SECONDS = 2e-3  # The most oversleep that later emulated steps make up for.
_REMEMBERED = 16


class Processor(ABC):
    """Runs a rank's computations, and lets their time pass on a real or a virtual clock."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport

    @abstractmethod
    async def compute(self, work: Callable[[], T], cost: OpCost, slowdown: float = 1.0) -> T:
        """Runs `work` as a device `slowdown` times slower would. `cost` is for a simulation."""

    def poll(self) -> None:
        """Moves transfers along. Call it from within `work`."""
        self.transport.poll()


class RealProcessor(Processor):
    """Computes on the wall clock, and emulates a slower device by sleeping after the work.

    A slowdown multiplies the work's time by the `model`, if there is one. Otherwise it multiplies
    the least that such work has lately taken, since the machine's noise only ever adds time.
    """

    def __init__(
        self,
        transport: Transport,
        device: Device = HOST,
        model: Callable[[OpCost], float] | None = None,
    ) -> None:
        super().__init__(transport)
        self._device, self._overslept, self._polling, self._is_slowed = device, 0.0, 0.0, False
        self._model = model and cache(model)
        self._recent = defaultdict[OpCost, deque[float]](lambda: deque(maxlen=_REMEMBERED))

    async def compute(self, work: Callable[[], T], cost: OpCost, slowdown: float = 1.0) -> T:
        self._is_slowed = slowdown != 1 or bool(self._model)
        if not self._is_slowed:
            result = work()
            await self.transport.loop.sleep_until(0)
            return result
        # CPU time leaves out the wait for a shared core, which the emulated step then absorbs.
        start = time.perf_counter()
        result, computed = self._device.timed(work, lambda: time.thread_time() - self._polling)
        end = start + slowdown * self._usual(cost, computed) - self._overslept
        await self.transport.loop.sleep_until(end)
        self._overslept = min(time.perf_counter() - end, _MOST_CREDIT_SECONDS)
        return result

    def _usual(self, cost: OpCost, computed: float) -> float:
        if self._model:
            return self._model(cost)
        if cost == OpCost() or cost.share != 1:  # A stretch between two waits, unlike the next.
            return computed
        self._recent[cost].append(computed)
        return min(self._recent[cost])

    def poll(self) -> None:
        """Moving messages is not slowed down."""
        cpu_time = time.thread_time if self._is_slowed else float  # Reading it is a system call.
        start = cpu_time()
        self.transport.poll()
        self._polling += cpu_time() - start
