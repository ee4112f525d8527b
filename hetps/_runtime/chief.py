"""Rank 0's second job: writing the run's files, evaluating, and deciding when the run ends.

For an evaluation the chief pauses every stage where it stands. Nothing is drained, so the
staleness is that of a run without evaluations, and the pause can be left out of the time.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import BinaryIO, Literal, TextIO

import numpy as np

from hetps import _trace
from hetps._data.feed import Feed
from hetps._devices import HOST, NOWHERE, Array, to_host
from hetps._devices.swap import Mapped
from hetps._layout import named
from hetps._runtime.blueprint import Blueprint
from hetps._runtime.control import Command, Pause, Run, Stop
from hetps._runtime.evaluation import OnDemand, Score, evaluate, on_device
from hetps._runtime.journal import Batch, Held, Journal, Loss, collect
from hetps._runtime.metrics import Metrics
from hetps._schedules import Work
from hetps._server.links import assemble
from hetps._server.messages import Publication
from hetps._server.service import Service
from hetps._staleness import FOREVER
from hetps._transport.base import Topic
from hetps._transport.channel import Channel
from hetps._transport.loop import Queue, Signal

_MINIBATCH = attrgetter("minibatch")

Reason = Literal["completed", "target_accuracy", "max_seconds", "interrupted", "diverged"]


@dataclass(frozen=True)
class Files:
    trace: BinaryIO
    record: BinaryIO
    metrics: TextIO


@dataclass(frozen=True)
class Progress:
    samples: int
    seconds: float
    loss: float | None
    accuracy: float | None


Display = Callable[[Blueprint], AbstractContextManager[Callable[[Progress], None]]]


def no_display(blueprint: Blueprint) -> AbstractContextManager[Callable[[Progress], None]]:
    return nullcontext(lambda progress: None)


@dataclass(frozen=True)
class Desk:
    """The chief's ties to the world outside the run."""

    files: Files
    show: Callable[[Progress], None] = lambda progress: None
    interrupted: Callable[[], bool] = lambda: False


@dataclass(frozen=True)
class Outcome:
    reason: Reason
    weights: dict[str, Array]
    minibatches: list[int]
    samples: int
    seconds: float
    score: Score | None
    seconds_to_target: float | None
    first_bad_loss: Loss | None
    held: list[Held]
    spent: list[dict[str, float]]
    """For each rank, the seconds of each kind of span in its trace."""
    memory: list[int]
    drains: list[list[int]]

    @property
    def utilisation(self) -> list[float]:
        """For each rank, the share of the time in which it computed."""
        work = (*(each.value for each in Work), _trace.SERVE)
        return [sum(spent.get(name, 0) for name in work) / self.seconds for spent in self.spent]


@dataclass(frozen=True)
class _Published:
    weights: dict[str, Array]
    sees: tuple[int, ...]
    at_rest: bool


class Chief:
    def __init__(
        self,
        blueprint: Blueprint,
        service: Service,
        journal: Journal,
        test: Feed | None,
        desk: Desk,
    ) -> None:
        self._blueprint, self._service, self._journal = blueprint, service, journal
        self._test, self._desk = test, desk
        self._settings, self._rule = blueprint.job.train, blueprint.strictest_rule
        self._metrics = Metrics(desk.files.metrics, len(blueprint.workers))
        self._news: Queue[_Published | None] = Queue()
        """Published weights, or None when there is a new reason to stop."""
        self._positions: dict[int, int] = {}
        self._state: dict[str, Array] = {}
        """Worker 0's, at the latest pause."""
        self._held: dict[int, Held] = {}
        self._spent: dict[int, dict[str, float]] = {}
        self._memory, memory = [0] * blueprint.job.ranks, blueprint.job.memory
        # Under a budget the whole model has no room here, so it is published into a file.
        self._room = Mapped(memory.swap_folder) if memory.budget else HOST
        self._room = self._room if blueprint.model.computes else NOWHERE
        self._drains: list[list[int]] = []
        self._reported = Signal()
        self._paused_seconds = 0.0
        self._evaluated = 0
        self._score: Score | None = None
        self._cut_short: Reason | None = None
        self._seconds_to_target: float | None = None
        self._first_bad_loss: Loss | None = None
        self._limits = self._open_limits()

    async def run(self) -> Outcome:
        """Returns when every rank has sent its last batch."""
        loop = self._service.transport.loop
        collecting = loop.spawn(collect(self._service.transport, self._take))
        loop.spawn(self._fetch())
        self._resume()
        while True:
            news = await self._news.get()
            if news and not news.at_rest and min(news.sees) >= min(self._limits):
                loop.spawn(self._fetch())  # The same round is about to come again, at rest.
                continue
            seconds = self._seconds()
            await self._pause()
            paused_at = loop.now()
            if news is None:
                self._limits = self._nearest_limits()
            elif reason := self._judge(news, seconds):
                break
            else:
                loop.spawn(self._fetch())
            self._paused_seconds += loop.now() - paused_at
            self._resume()
        self._tell([Stop()] * len(self._limits))
        await collecting
        self._metrics.finish(self._score)
        final = news.weights | self._state
        return Outcome(
            reason,
            self._blueprint.model.for_saving({name: to_host(each) for name, each in final.items()}),
            list(news.sees),
            self._metrics.samples,
            seconds,
            self._score,
            self._seconds_to_target,
            self._first_bad_loss,
            [self._held[rank] for rank in sorted(self._held)],
            [self._spent[rank] for rank in sorted(self._spent)],
            self._memory,
            self._drains,
        )

    def _judge(self, news: _Published, seconds: float) -> Reason | None:
        """Evaluates, and gives the reason to end the run here, if there is one."""
        if self._test:
            size = max(worker.batch_size or 1 for worker in self._blueprint.workers)
            state = {name: values.copy() for name, values in self._state.items()}
            device, lazily = self._service.device, bool(self._blueprint.job.memory.budget)
            weights = (OnDemand if lazily else on_device)(news.weights | state, device)
            size = -(-size // self._blueprint.job.microbatches) if lazily else size
            self._score = evaluate(self._blueprint.model, weights, self._test, device, size)
        self._evaluated, target = min(news.sees), self._settings.target_accuracy
        reached = bool(target and self._score and (self._score.accuracy or 0) >= target)
        if reached and self._seconds_to_target is None:
            self._seconds_to_target = seconds
        if news.at_rest:
            weights = news.weights if self._blueprint.model.computes else {}
            if self._first_bad_loss or not all(np.isfinite(w).all() for w in weights.values()):
                return "diverged"
            if self._evaluated == self._blueprint.minibatches:
                return "completed"
            if reached or self._cut_short:
                return "target_accuracy" if reached else self._cut_short
            self._drains.append(list(news.sees))
            self._limits = self._open_limits()
        elif reached:
            # Updates in flight will still change the weights, so they are judged again at rest.
            self._limits = self._nearest_limits()
        self._metrics.score(self._evaluated, self._score)
        return None

    def _next_evaluation(self) -> int:
        every = self._service.publish_every or FOREVER
        return self._rule.wave_end((self._evaluated // every + 1) * every)

    def _open_limits(self) -> list[int]:
        limit = self._blueprint.minibatches
        if self._rule.exact and self._settings.target_accuracy:
            # Else timing would decide where the run stops. Exact versions do not feel the drain.
            limit = min(limit, self._next_evaluation())
        return [limit] * len(self._blueprint.workers)

    def _nearest_limits(self) -> list[int]:
        """The soonest that each worker can come to rest without leaving another stranded."""
        started = [0] * len(self._limits)
        for rank, position in self._positions.items():
            worker = self._blueprint.stages[rank].worker
            started[worker] = max(started[worker], position)
        ends = [
            min(limit, self._rule.wave_end(position + 1))
            for limit, position in zip(self._limits, started, strict=True)
        ]
        least = max(ends) if self._rule.lockstep else self._rule.others(max(ends))
        return [max(end, least) for end in ends]

    async def _pause(self) -> None:
        self._positions.clear()
        self._tell([Pause()] * len(self._limits))
        await self._reported.until(lambda: len(self._positions) == len(self._blueprint.stages))
        for rank, role in enumerate(self._blueprint.stages):
            if role.worker == 0 and (parts := self._blueprint.state_of(role)):
                channel: Channel[None] = Channel(self._service.transport, rank, Topic.STATE)
                _, arrays = await channel.receive(self._service.device.empty)
                self._state |= zip((part.name for part in parts), arrays, strict=True)

    def _resume(self) -> None:
        self._tell([Run(limit) for limit in self._limits])

    def _tell(self, by_worker: Sequence[Command]) -> None:
        for rank, role in enumerate(self._blueprint.stages):
            Channel(self._service.transport, rank, Topic.CONTROL).send(by_worker[role.worker])

    async def _fetch(self) -> None:
        blocks, segments = self._blueprint.blocks, self._blueprint.segments
        service = replace(self._service, device=self._room)
        parts = await self._service.transport.loop.gather(
            assemble(service, block, segments[block.index], Topic.PUBLICATION, Publication)
            for block in blocks
        )
        header, weights = parts[0][0], named(blocks, (values for _, values in parts))
        weights = self._blueprint.untiled(weights, self._room)
        self._news.put(_Published(weights, header.sees, header.at_rest))

    def _take(self, rank: int, batch: Batch) -> None:
        self._desk.files.trace.write(batch.trace)
        self._desk.files.record.write(batch.record)
        for loss in batch.losses:
            self._metrics.add(loss, self._paused_seconds)
            if not math.isfinite(loss.total or 0):
                if not self._first_bad_loss:
                    self._news.put(None)
                self._first_bad_loss = min(self._first_bad_loss or loss, loss, key=_MINIBATCH)
        self._metrics.write_before(min(self._next_evaluation(), *self._limits))
        if batch.held:
            self._held[rank] = batch.held
        self._memory[rank] = batch.memory
        if batch.spent is not None:
            self._spent[rank] = batch.spent
        if batch.position is not None:
            self._positions[rank] = batch.position
            self._reported.notify()
        out_of_time = self._seconds() > (self._settings.max_seconds or math.inf)
        if not self._cut_short and (out_of_time or self._desk.interrupted()):
            self._cut_short = "max_seconds" if out_of_time else "interrupted"
            self._news.put(None)
        accuracy = self._score.accuracy if self._score else None
        self._desk.show(
            Progress(self._metrics.samples, self._seconds(), self._metrics.loss, accuracy)
        )

    def _seconds(self) -> float:
        return self._journal.seconds() - self._paused_seconds
