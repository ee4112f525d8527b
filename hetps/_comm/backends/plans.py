"""The backend that runs hetps's own algorithms, such as the ring, over a transport."""

import time

import numpy as np

from hetps._comm.algorithms import registry
from hetps._comm.algorithms.plan import Plan
from hetps._comm.algorithms.task import Task
from hetps._comm.backends.base import Backend, Operation
from hetps._comm.backends.executor import LONGEST_SLICE, execute
from hetps._comm.backends.native import NativeEngine
from hetps._comm.transport.base import PROBE, Transport
from hetps._comm.transport.channel import share
from hetps._comm.transport.loop import run_blocking, wait_all
from hetps._core.devices import Array, overlap

# A little under a power of two, so that with its header a slice is within an MPI's eager limit.
_HEADER_BYTES = 1 << 10
_SHORTEST_SLICE = (64 << 10) - _HEADER_BYTES
TYPICAL_SLICE = 512 << 10
GPU_SLICE = 32 << 20  # A GPU moves this in about the time that Python takes over a step.

_SLICE_SECONDS = 2e-3
_PROBE_BYTES = 1 << 20


class PlanBackend(Backend):
    """Runs plans, on long arrays in slices of `slice_bytes`. If that is None, it is measured.

    `order` is the ranks in the order of the best ring, if one is known.
    """

    def __init__(
        self, transport: Transport, slice_bytes: int | None, order: tuple[int, ...] = ()
    ) -> None:
        self.transport, self.slice_bytes, self.order = transport, slice_bytes, order
        self.engine: NativeEngine | None = None
        """Runs the plans that it can, in place of the Python executor."""

    def prepare(self, algorithm: str, task: Task) -> Operation:
        return self.prepare_plan(self._plan(algorithm, task), task)

    def prepare_plan(self, plan: Plan, task: Task) -> Operation:
        async def run(x: Array, out: Array) -> None:
            width = self._slice_for(task) or await self.measure()
            engine = self.engine
            if engine and (operation := engine.lower_plan(plan, task, width, overlap(x, out))):
                await run_blocking(lambda: engine.run(operation, x, out))
            else:
                await execute(plan, task, self.transport, x, out, width)

        return run

    def lower(self, algorithm: str, task: Task, in_place: bool) -> bytes | None:
        if self.engine and (width := self._slice_for(task)):
            return self.engine.lower_plan(self._plan(algorithm, task), task, width, in_place)
        return None

    def _plan(self, algorithm: str, task: Task) -> Plan:
        team = task.team._replace(order=self.order) if self.order else task.team
        return registry.plan_for(task.collective, algorithm, team)

    def _slice_for(self, task: Task) -> int | None:
        """None if the task is long, and the links have yet to be measured."""
        is_short = task.longest * task.wire_dtype.itemsize <= _SHORTEST_SLICE
        return self.slice_bytes or (LONGEST_SLICE if is_short else None)

    async def measure(self) -> int:
        """Sets the slice to what the slowest link carries in one or two milliseconds.

        Shorter slices would keep Python busy. Longer ones fill the network's queues, where they
        hold up the acknowledgements that later slices wait for.
        """
        self.slice_bytes = LONGEST_SLICE
        if len(set(self.transport.hosts)) > 1:
            # The first try also opens the connections.
            seconds = min([await self._pass_on(), await self._pass_on()])
            slowest = max(await share(self.transport, seconds, float))
            carried = int(_PROBE_BYTES * _SLICE_SECONDS / slowest)
            fitting = (1 << carried.bit_length()) // 2 - _HEADER_BYTES
            self.slice_bytes = min(max(fitting, _SHORTEST_SLICE), LONGEST_SLICE)
        return self.slice_bytes

    async def _pass_on(self) -> float:
        transport, (outgoing, incoming) = self.transport, np.ones((2, _PROBE_BYTES), np.uint8)
        after, before = ((transport.rank + step) % transport.size for step in (1, -1))
        start, tag = time.perf_counter(), PROBE.tag()
        received = transport.receive(incoming, before, tag)
        await wait_all([received, transport.send(outgoing, after, tag)])
        return time.perf_counter() - start
