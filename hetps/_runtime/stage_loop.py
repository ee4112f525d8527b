"""The one loop that runs every schedule: do the first action that is ready, or wait."""

import random
from collections.abc import Callable
from typing import TypeVar

from hetps import _trace
from hetps._devices import Device
from hetps._nn.model import Values
from hetps._runtime.blueprint import Blueprint, StageRole
from hetps._runtime.control import Command, Run, Stop
from hetps._runtime.journal import Journal
from hetps._runtime.passes import Passes
from hetps._schedules import SCHEDULES, Action, Place, Work
from hetps._server.replica import Replica
from hetps._server.service import EVALUATOR
from hetps._transport.base import Topic, Transport
from hetps._transport.channel import Channel
from hetps._transport.loop import Signal

T = TypeVar("T")

_Piece = tuple[int, int]  # minibatch, micro-batch


class _Neighbour:
    """The stage before or after this one. What it sends is received in the background."""

    def __init__(
        self,
        transport: Transport,
        device: Device,
        peer: int,
        sends: Topic,
        gets: Topic,
        changed: Signal,
    ) -> None:
        self._outgoing: Channel[None] = Channel(transport, peer, gets)
        self.arrived: dict[_Piece, Values] = {}
        self._incoming: Channel[_Piece | None] = Channel(transport, peer, sends, 0, _Piece | None)
        self._changed, self._device = changed, device

    def send(self, piece: _Piece, values: Values) -> None:
        self._outgoing.send(piece, *values)

    def close(self) -> None:
        self._outgoing.send(None)

    async def run(self) -> None:
        while True:
            piece, arrays = await self._incoming.receive(self._device.empty)
            if piece is None:
                return
            self.arrived[piece] = tuple(arrays)
            self._changed.notify()


class StageLoop:
    def __init__(
        self,
        transport: Transport,
        blueprint: Blueprint,
        role: StageRole,
        passes: Passes,
        replicas: list[Replica],
        journal: Journal,
        changed: Signal,
    ) -> None:
        """`changed` is notified whenever something that an action may wait for has arrived."""
        self._transport, self._blueprint, self._role = transport, blueprint, role
        self._passes, self._replicas, self._journal = passes, replicas, journal
        self._changed, self._rule = changed, blueprint.rule
        rank, forward, back = transport.rank, Topic.ACTIVATION, Topic.GRADIENT
        self._before = (
            None
            if role.first
            else _Neighbour(transport, passes.device, rank - 1, forward, back, changed)
        )
        self._after = (
            None
            if role.last
            else _Neighbour(transport, passes.device, rank + 1, back, forward, changed)
        )
        self._worker = blueprint.workers[role.worker]
        self._cost = sum(blueprint.model.layers[index].cost for index in role.layers)
        self._jitter = random.Random(f"{blueprint.job.train.seed} {role.worker} {role.stage}")
        self._limit = self._started = self._updated = 0
        self._paused = self._stopped = self._busy = False
        self._rested = Signal()

    async def run(self) -> None:
        job, role, loop = self._blueprint.job, self._role, self._transport.loop
        neighbours = [neighbour for neighbour in (self._before, self._after) if neighbour]
        listening = [each.run() for each in neighbours] + [r.link.run() for r in self._replicas]
        background = loop.spawn(loop.gather([self._obey(), *listening]))
        minibatches = range(1, self._blueprint.minibatches + 1)
        place = Place(role.stage, role.stages, minibatches, job.microbatches)
        queues = SCHEDULES[job.pipeline.schedule or ""](place)
        heads = [next(queue, None) for queue in queues]
        while any(heads) and not self._stopped:
            obstacles = []
            for number, action in enumerate(heads):
                if action and (obstacle := self._obstacle(action)):
                    obstacles.append(obstacle)
                elif action:
                    self._busy = True
                    await self._perform(action)
                    self._busy = False
                    self._rested.notify()
                    heads[number] = next(queues[number], None)
                    break
            else:
                start = loop.now()
                await self._changed.wait()
                self._journal.trace(obstacles[-1], start)
        for replica in self._replicas:
            replica.close()
        for neighbour in neighbours:
            neighbour.close()
        await background

    async def _obey(self) -> None:
        chief: Channel[Command] = Channel(
            self._transport, EVALUATOR, Topic.CONTROL, incoming=Command
        )
        while not self._stopped:
            command, _ = await chief.receive()
            self._paused = not isinstance(command, Run)
            if isinstance(command, Run):
                self._limit = command.limit
            elif isinstance(command, Stop):
                self._stopped = True
            else:
                await self._rested.until(lambda: not self._busy)
                self._journal.send(position=self._started)
            self._changed.notify()

    def _obstacle(self, action: Action) -> str | None:
        """What the action is waiting for, as the trace calls it."""
        work, minibatch, _ = action
        if self._paused:
            return _trace.EVALUATION
        if minibatch > self._started:
            allowed = minibatch <= self._limit
            if work is not Work.FORWARD or not allowed or self._updated < self._rule.own(minibatch):
                return _trace.WAIT_FOR_PIPELINE
            # Every block is asked, and before the input has come, so that their pulls overlap.
            if False in [replica.ready(minibatch) for replica in self._replicas]:
                return _trace.WAIT_FOR_WEIGHTS
        source = {Work.FORWARD: self._before, Work.BACKWARD: self._after}.get(work)
        if source and action[1:] not in source.arrived:
            return _trace.WAIT_FOR_PIPELINE
        return None

    def _samples_in(self, action: Action) -> int:
        size = self._blueprint.dealer.size(self._role.worker, action.minibatch)
        return len(range(action.microbatch, size, self._blueprint.job.microbatches))

    async def _perform(self, action: Action) -> None:
        work, minibatch, microbatch = action
        start, piece = self._transport.loop.now(), (minibatch, microbatch)
        if work is Work.UPDATE:
            updates = await self._compute(lambda: self._passes.update(minibatch), self._cost)
            self._updated = minibatch
            halt = minibatch == self._limit
            for replica, update in zip(self._replicas, updates, strict=True):
                replica.add(update, halt)
        else:
            if minibatch > self._started:
                self._started = minibatch
                self._passes.begin(minibatch)
            source, run, target, passes = (
                (self._before, self._passes.forward, self._after, 1)
                if work is Work.FORWARD
                else (self._after, self._passes.backward, self._before, 2)
            )
            given = source.arrived.pop(piece) if source else ()
            # An empty piece still travels, so that no stage overtakes the one before it.
            samples = self._samples_in(action)
            made = await self._compute(
                lambda: run(*piece, given) if samples else (), passes * samples * self._cost
            )
            if target:
                target.send(piece, made)
        self._journal.trace(work.value, start, minibatch)

    async def _compute(self, work: Callable[[], T], cost: float) -> T:
        slowdown, sigma = self._worker.slowdown_of(self._role.stage), self._worker.jitter
        if sigma:
            slowdown *= self._jitter.lognormvariate(-sigma * sigma / 2, sigma)
        return await self._transport.compute(work, cost, slowdown)
