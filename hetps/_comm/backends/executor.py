"""Runs any plan, in Python: on GPUs, in simulations, and as the reference for the C extension.

Long chunks are cut into slices, and the plan runs once per slice. A few slices are under way at
once, each in its own lane, so that one lane's message is on the wire while another's is reduced:

    lane 0   send ---- reduce  send ---- | send ----
    lane 1      send ---- reduce  send ---- | send --
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hetps._comm.algorithms.plan import Plan, Step
from hetps._comm.algorithms.task import Task
from hetps._comm.transport.base import PLAN, Transport
from hetps._comm.transport.loop import Future, wait_all
from hetps._core.devices import Array, Device, device_of, overlap

LANES = 3
LONGEST_SLICE = 2 << 20

_POOLED_BYTES = range(64 << 10, LONGEST_SLICE + 1)


def slice_width(plan: Plan, task: Task, slice_bytes: int) -> int:
    """The elements of each chunk that go through the plan at one time."""
    longest = max(task.cut_into(plan.chunks))
    return max(1, slice_bytes // task.wire_dtype.itemsize if plan.pipelined else longest)


async def execute(
    plan: Plan, task: Task, transport: Transport, x: Array, out: Array, slice_bytes: int
) -> None:
    """Runs `plan` from flat `x` into `out`, which are apart or hold a chunk in the same place."""
    lengths = task.cut_into(plan.chunks)
    inputs = {c: x[span] for c, span in task.spans(task.collective.has, lengths).items()}
    results = {c: out[span] for c, span in task.spans(task.collective.wants, lengths).items()}
    in_place = inputs.keys() & results.keys() if overlap(x, out) else set()
    dtype, device, width = task.wire_dtype, device_of(out), slice_width(plan, task, slice_bytes)
    starts = range(0, max(lengths), width)

    async def run_lane(lane: int) -> None:
        tag = PLAN.tag(lane)
        for start in starts[lane::LANES]:
            cut = slice(start, start + width)
            homes = {chunk: result[cut] for chunk, result in results.items()}
            values = {c: homes[c] if c in in_place else whole[cut] for c, whole in inputs.items()}
            sizes = [len(range(length)[cut]) for length in lengths]
            await _Slice(task, dtype, device, transport, tag, sizes, values, homes).run(plan)

    if len(starts) == 1:
        await run_lane(0)
    else:
        await transport.loop.gather(run_lane(lane) for lane in range(min(LANES, len(starts))))


@dataclass(slots=True)
class _Slice:
    """One run of a plan, over one slice of every chunk.

    A chunk's value is read from x until it is first written, which saves copying x to out. New
    values go to the chunk's *home*, its place in out. While a send is still reading that, a
    reduction goes to a spare buffer instead, so that two ranks can swap.
    """

    task: Task
    dtype: np.dtype[Any]
    device: Device
    transport: Transport
    tag: int
    sizes: list[int]
    values: dict[int, Array]
    homes: dict[int, Array]
    _sends: list[Future[None]] = field(default_factory=list)
    _reading_home: dict[int, list[Future[None]]] = field(default_factory=dict)

    async def run(self, plan: Plan) -> None:
        for step, spent in zip(plan.steps, last_uses(plan), strict=True):
            if step.verb == "send":
                self._send(step.chunks, step.peer)
            else:
                if step.verb == "receive":
                    await wait_all(self._reading_home.get(step.chunks[0], ()))
                buffer = self._buffer_for(step)
                await self.transport.receive(buffer, step.peer, self.tag)
                self._take(step, buffer)
            for chunk in spent:
                if chunk not in self.homes:
                    del self.values[chunk]
        await wait_all(self._sends)
        for chunk, home in self.homes.items():
            if self.task.reduction:
                self.task.reduction.finish(self._value(chunk), self.task.contributors, home)
            elif self.values[chunk] is not home:
                home[...] = self.values[chunk]

    def _send(self, chunks: Sequence[int], peer: int) -> None:
        values = [self._value(chunk) for chunk in chunks]
        message = values[0] if len(values) == 1 else np.concatenate(values, dtype=self.dtype)
        self._sends.append(sent := self.transport.send(message, peer, self.tag))
        if message is self.homes.get(chunks[0]):
            self._reading_home.setdefault(chunks[0], []).append(sent)

    def _buffer_for(self, step: Step) -> Array:
        chunk, *others = step.chunks
        home = None if others else self._free_home(chunk)
        if home is not None and (step.verb == "receive" or home is not self.values[chunk]):
            return home
        size = sum(self.sizes[chunk] for chunk in step.chunks)
        if size * self.dtype.itemsize not in _POOLED_BYTES:
            return self.device.empty(size, self.dtype)
        return self.device.lease(1 << (size - 1).bit_length(), self.dtype)[:size]

    def _take(self, step: Step, buffer: Array) -> None:
        start = 0
        for chunk in step.chunks:
            stop = start + self.sizes[chunk]
            value = buffer if len(step.chunks) == 1 else buffer[start:stop]
            if step.verb == "reduce" and (reduction := self.task.reduction):
                # The lower rank's value first, so that two ranks that swap get the same bits.
                a, b = (value, self._value(chunk))[:: 1 if step.peer < self.task.team.rank else -1]
                home = self._free_home(chunk)
                value = reduction.combine(a, b, out=value if home is None else home)
            self.values[chunk], start = value, stop

    def _value(self, chunk: int) -> Array:
        value, reduction = self.values[chunk], self.task.reduction
        return reduction.widen(value) if reduction else value

    def _free_home(self, chunk: int) -> Array | None:
        home = self.homes.get(chunk)
        if home is None or home.dtype != self.dtype:
            return None
        return home if all(sent.done for sent in self._reading_home.get(chunk, ())) else None


@functools.lru_cache(maxsize=256)
def last_uses(plan: Plan) -> list[list[int]]:
    """For each step, the chunks that no later step names."""
    last = {chunk: n for n, step in enumerate(plan.steps) for chunk in step.chunks}
    return [[c for c in step.chunks if last[c] == n] for n, step in enumerate(plan.steps)]
