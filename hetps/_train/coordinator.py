"""Rank 0's second role: it writes the run's files, evaluates, saves, and ends the run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from hetps._comm.transport.loop import Queue, Signal
from hetps._core.devices import Array
from hetps._core.processes import release_freed_memory
from hetps._data.dataset import Dataset
from hetps._formats import toml, trace
from hetps._model.layout import named
from hetps._sync.links import assemble
from hetps._sync.messages import PUBLICATIONS, Publication
from hetps._sync.record import Ending
from hetps._sync.staleness import FOREVER
from hetps._train.checkpoint.checkpointer import AsyncCheckpointer
from hetps._train.checkpoint.store import CheckpointManifest
from hetps._train.checkpoint.train_state import allocator
from hetps._train.commands import BUFFERS, COMMANDS, Command, Pause, Run, Save, Stop
from hetps._train.context import TrainContext
from hetps._train.evaluation import OnDemand, Score, evaluate, on_device
from hetps._train.metrics import Metrics, MetricsState
from hetps._train.rank_log import LogBatch, LossReport, collect
from hetps._train.run_io import Outcome, Progress, Reason, RunIO
from hetps._train.stop_points import StopPoints


@dataclass(frozen=True)
class _Published:
    """The global weights by name, with the fields of their `Publication`."""

    weights: dict[str, Array]
    sees: tuple[int, ...]
    quiescent: bool


class Coordinator:
    """Tells the stages how far to run, and acts on the weights that are published to it.

    For an evaluation it pauses every stage where it stands. Nothing is drained, so the staleness is
    that of a run without evaluations, and the pause can be left out of the time. For a checkpoint
    it sets the workers' limits to the end of a wave, where they wait until they have copied their
    state.
    """

    def __init__(
        self, context: TrainContext, dataset: Dataset, run_io: RunIO, base: dict[str, Array]
    ) -> None:
        """`base` is the plan's `base_weights`, from before the model let go of them."""
        plan, sync, log, _ = context
        self._plan, self._sync, self._log = plan, sync, log
        self._dataset, self._run_io, self._settings = dataset, run_io, plan.job.train
        earlier = run_io.resumed.manifest if run_io.resumed else None
        tally = earlier.tally if earlier else MetricsState()
        self._metrics = Metrics(run_io.files.metrics, plan.attempt, tally, run_io.listeners)
        self._paused_seconds = earlier.paused if earlier else 0.0
        self._seconds_to_target: float | None = None
        if earlier and earlier.target == self._settings.target_accuracy:
            self._seconds_to_target = earlier.seconds_to_target
        self._events: Queue[_Published | None] = Queue()
        """Published weights, or None when there is a new reason to halt the workers."""
        self._positions: dict[int, int] = {}
        """By rank, the last minibatch that it had started when it answered a pause."""
        self._state = base
        """Worker 0's buffers and frozen parameters, at the latest pause."""
        self._drains: list[list[int]] = []
        self._reported, self._spare = Signal(), plan.spare_room()
        self._evaluated = min(plan.attempt.start)
        self._score: Score | None = None
        self._at_target = self._evaluating = False
        self._cut_short: Reason | None = None
        self._first_bad_loss: LossReport | None = None
        self._checkpointer = run_io.store and AsyncCheckpointer(plan, sync.transport, run_io.store)
        self._limits = StopPoints(plan, bool(run_io.store), log.seconds())
        self._limits.open(self._next_evaluation())

    def activity(self) -> str | None:
        return "evaluating" if self._evaluating else None

    async def run(self) -> Outcome:
        """Returns when every rank has sent the last of its log."""
        loop, started = self._sync.transport.loop, self._seconds()
        collecting = loop.spawn(collect(self._sync.transport, self._take_log))
        loop.spawn(self._fetch())
        while True:
            self._command_stages([Run(limit) for limit in self._limits.by_worker])
            event = await self._next_event()
            seconds = self._seconds()
            if event is None:
                await self._pause(trace.CHECKPOINT)
                self._limits.narrow(self._positions)
            elif reason := await self._handle(event, seconds):
                break
            else:
                loop.spawn(self._fetch())
        self._command_all(Stop())
        usage = await collecting
        self._metrics.finish(self._score)
        return Outcome(
            reason,
            event.weights | self._state,
            self._ending(event),
            self._metrics.samples,
            seconds,
            max(seconds - started, 1e-9),
            self._run_io.timing,
            self._score,
            self._seconds_to_target,
            self._first_bad_loss,
            usage,
            self._checkpointer.saved if self._checkpointer else None,
        )

    async def _next_event(self) -> _Published | None:
        while True:
            event = await self._events.get()
            if not event or event.quiescent or min(event.sees) < min(self._limits.by_worker):
                return event
            # The same round is about to come again, once the run is quiescent.
            self._sync.transport.loop.spawn(self._fetch())

    async def _handle(self, event: _Published, seconds: float) -> Reason | None:
        """Evaluates and saves as is due. Returns the reason to end the run here, if any."""
        due = not event.quiescent or self._at_target or min(event.sees) >= self._next_evaluation()
        await self._pause(trace.EVALUATION if due else trace.CHECKPOINT)
        if self._plan.model.is_large:
            release_freed_memory()
        if due:
            self._evaluate(event, seconds)
            self._metrics.score(self._evaluated, self._score)
        if not event.quiescent:
            # Updates in flight will change the weights, so they are evaluated again at the limit.
            if self._at_target:
                self._limits.narrow(self._positions)
            return None
        if (reason := self._reason_to_end(event)) != "diverged":
            await self._save(event, reason)
        if not reason:
            # Only schedules with exact delays need the drains, to excuse what follows one.
            if self._plan.rule.stashed and not self._plan.rule.fixed:
                self._drains.append(list(event.sees))
            self._limits.open(self._next_evaluation())
            return None
        if self._checkpointer:  # First, since a scheduler may not wait for the evaluation.
            await self._checkpointer.idle()
        if not due:
            self._evaluate(event, seconds)
        return reason

    def _reason_to_end(self, event: _Published) -> Reason | None:
        weights = self._plan.model.for_saving(event.weights)
        if self._first_bad_loss or not all(np.isfinite(w).all() for w in weights.values()):
            return "diverged"
        if min(event.sees) == self._plan.attempt.last:
            return "completed"
        return "target_accuracy" if self._at_target else self._cut_short

    def _evaluate(self, event: _Published, seconds: float) -> None:
        self._evaluating, start = True, self._log.seconds()
        if test := self._dataset.test:
            size = max(self._plan.attempt.batch_sizes)
            frozen, device = self._plan.model.frozen, self._sync.device
            state = {n: each if n in frozen else each.copy() for n, each in self._state.items()}
            is_short = self._spare is not self._plan.host
            weights = (OnDemand if is_short else on_device)(event.weights | state, device)
            size = -(-size // self._plan.strategy.pipeline.microbatches) if is_short else size
            self._score = evaluate(self._plan.model, weights, test, device, size)
        self._evaluated, target = min(event.sees), self._settings.target_accuracy
        self._at_target = bool(target and self._score and (self._score.accuracy or 0) >= target)
        if self._at_target and self._seconds_to_target is None:
            self._seconds_to_target = seconds
        self._evaluating = False
        self._paused_seconds += self._log.seconds() - start

    def _next_evaluation(self) -> int:
        every = self._sync.publish_every or FOREVER
        return self._plan.rule.wave_end((self._evaluated // every + 1) * every)

    async def _save(self, event: _Published, ending: Reason | None) -> None:
        plan, limits, checkpointer = self._plan, self._limits, self._checkpointer
        wanted = limits.checkpoint_due(event.sees) or (ending and limits.periodic)
        if not checkpointer or not (wanted or ending == "interrupted"):
            return
        await checkpointer.idle()
        within_a_wave = plan.rule.fixed and event.sees[0] % plan.rule.wave
        if not within_a_wave and min(event.sees) != checkpointer.saved:
            self._positions.clear()
            self._command_all(Save())
            await self._reported.until(lambda: len(self._positions) == plan.job.ranks)
            manifest = CheckpointManifest(
                milestone=plan.attempt.resume_point(event.sees),
                ending=msgspec.structs.replace(self._ending(event), job=toml.dumps(plan.job)),
                samples=plan.attempt.samples,
                data=self._dataset.fingerprint,
                classes=list(self._dataset.classes),
                clock=self._log.seconds(),
                paused=self._paused_seconds,
                timing=self._run_io.timing,
                target=self._settings.target_accuracy,
                seconds_to_target=self._seconds_to_target,
                tally=self._metrics.tally(),
                lengths=self._run_io.files.lengths(),
            )
            checkpointer.begin(manifest, self._weights(event))
        limits.saved(event.sees, self._log.seconds())

    def _weights(self, event: _Published) -> dict[str, Array]:
        return self._plan.model.for_saving(event.weights | self._state)

    def _ending(self, event: _Published) -> Ending:
        timing_only = not self._plan.model.saved_shapes()
        return Ending([*event.sees], None, self._run_io.threads, [*self._drains], timing_only)

    async def _pause(self, why: str) -> None:
        self._positions.clear()
        self._command_stages([Pause(why)] * len(self._plan.layout.workers))
        await self._reported.until(lambda: len(self._positions) == len(self._plan.layout.stages))
        for rank, role in enumerate(self._plan.layout.stages):
            if role.worker == 0 and role.state:
                channel = self._sync.channel(rank, BUFFERS, kind=list[str])
                self._state |= zip(*await channel.receive(allocator(self._spare)), strict=True)

    def _command_stages(self, by_worker: Sequence[Command]) -> None:
        for rank, role in enumerate(self._plan.layout.stages):
            self._sync.channel(rank, COMMANDS).send(by_worker[role.worker])

    def _command_all(self, command: Save | Stop) -> None:
        for rank in range(self._plan.job.ranks):
            self._sync.channel(rank, COMMANDS).send(command)

    async def _fetch(self) -> None:
        """Receives the next published weights of every block."""
        blocks, segments = self._plan.layout.blocks, self._plan.layout.segments
        sync = replace(self._sync, device=self._spare)
        parts = await self._sync.transport.loop.gather(
            assemble(sync, block, segments[block.index], PUBLICATIONS, Publication)
            for block in blocks
        )
        header, weights = parts[0][0], named(blocks, (values for _, values, _ in parts))
        weights = self._plan.layout.unsharded(weights, self._spare)
        self._events.put(_Published(weights, header.sees, header.quiescent))

    def _take_log(self, rank: int, batch: LogBatch) -> None:
        self._run_io.files.trace.write(batch.trace)
        self._run_io.files.record.write(batch.record)
        for loss in batch.losses:
            self._metrics.add(loss, self._paused_seconds)
            if not math.isfinite(loss.total or 0):
                if not self._first_bad_loss:
                    self._events.put(None)
                if not self._first_bad_loss or loss.minibatch < self._first_bad_loss.minibatch:
                    self._first_bad_loss = loss
        self._metrics.write_before(min(self._next_evaluation(), *self._limits.by_worker))
        if batch.position is not None:
            self._positions[rank] = batch.position
            self._reported.notify()
        out_of_time = self._seconds() > (self._settings.max_seconds or math.inf)
        if not self._cut_short and (out_of_time or batch.interrupted):
            self._cut_short = "max_seconds" if out_of_time else "interrupted"
            self._events.put(None)
        if self._limits.must_ask(self._log.seconds(), self._metrics.samples):
            self._events.put(None)
        accuracy = self._score.accuracy if self._score else None
        progress = Progress(self._metrics.samples, self._seconds(), self._metrics.loss, accuracy)
        self._run_io.show(progress)

    def _seconds(self) -> float:
        return self._log.seconds() - self._paused_seconds
