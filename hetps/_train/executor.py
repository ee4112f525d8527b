"""The arithmetic of one stage: its forward passes, backward passes and updates."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from hetps._comm.group import ProcessGroup
from hetps._core.devices import Array, ScalarFuture
from hetps._data.loader import Loader
from hetps._data.samples import Batch
from hetps._model.gradients import GradientAccumulator
from hetps._model.interface import Activations, Fill, Gradients, PassContext, Weights
from hetps._model.layout import named
from hetps._pipeline.actions import Action, Work
from hetps._sync.context import SyncContext
from hetps._sync.messages import GradientInfo
from hetps._sync.record import Use
from hetps._sync.replica import Replica, Version
from hetps._train.checkpoint.train_state import TrainState
from hetps._train.data_checks import check_labels
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.plan.layout import StageRole
from hetps._train.rank_log import PeakUsage, RankLog

_POLL_SECONDS = 5e-4


class _Tape(NamedTuple):
    saved: Any
    errors: Gradients | None
    """The loss's, in the model's last part."""


@dataclass
class _InFlight:
    """A minibatch between its first forward pass and its update. This keeps its weights alive."""

    versions: list[Version]
    weights: Weights
    pieces: Sequence[slice]
    batch: Batch | None
    gradients: GradientAccumulator
    tapes: dict[tuple[int, int], _Tape] = field(default_factory=dict)
    """By micro-batch and chunk, as is `postponed`."""
    postponed: dict[tuple[int, int], list[Fill]] = field(default_factory=dict)
    losses: list[ScalarFuture] = field(default_factory=list)


class StageExecutor:
    """Only the first stage reads data. The targets travel behind the activations."""

    def __init__(
        self,
        plan: ExecutionPlan,
        role: StageRole,
        replicas: list[Replica],
        loader: Loader | None,
        sync: SyncContext,
        log: RankLog,
        train_state: TrainState,
        group: ProcessGroup | None,
    ) -> None:
        self._plan, self._role, self.replicas = plan, role, replicas
        self._sync, self._log = sync, log
        self.device, self.loader, self.train_state = sync.device, loader, train_state
        self._stages = plan.stages(role, group, self.device)
        self._scale, self.state = train_state.loss_scale(role), train_state.state(role)
        self._optimizers = [train_state.optimizer(block) for block in role.blocks]
        self._next_poll = 0.0
        self.in_flight: dict[int, _InFlight] = {}
        self.held = PeakUsage(overflows=self._scale.overflows)

    def begin(self, minibatch: int) -> None:
        worker = self._role.worker
        versions = [replica.version(minibatch) for replica in self.replicas]
        weights = named(self._role.blocks, (version.values for version in versions)) | self.state
        pieces = self._plan.updates.pieces(worker, minibatch)
        batch = self.loader.take(minibatch) if self.loader and pieces else None
        if batch and self._plan.job.data.dataset:  # The labels in files have been checked.
            rows = self._plan.attempt.sampler.rows(worker, minibatch)
            check_labels(self._plan.model, batch.targets, rows, "the training dataset")
        gradients = GradientAccumulator(self.device)
        self.in_flight[minibatch] = _InFlight(versions, weights, pieces, batch, gradients)
        self._record(minibatch, "forward")
        if self._role.last and not pieces:
            self._log.loss(worker, minibatch, 0, 0, [])
        buffers = {id(each.versions[0].values) for each in self.in_flight.values() if versions}
        self.held.versions = max(self.held.versions, len(buffers))

    def run(self, action: Action, given: Activations) -> Activations:
        """A pass, from what its neighbour gave to what goes on to the other one."""
        if action.minibatch not in self.in_flight:
            self.begin(action.minibatch)
        if action.microbatch >= len(pieces := self.in_flight[action.minibatch].pieces):
            return Activations()  # It still travels, so that no stage overtakes the one before it.
        if self._role.member:  # The leader has the samples. A follower is told only how many.
            piece = pieces[action.microbatch]
            blank = self.device.empty((piece.stop - piece.start, 0), self._plan.model.dtype)
            given = Activations((blank,) * (1 + (action.work is Work.FORWARD)))
        if action.work is Work.WEIGHTS:
            self._weight_gradients(action)
            return Activations()
        return (self._forward if action.work is Work.FORWARD else self._backward)(action, given)

    def _forward(self, action: Action, inputs: Activations) -> Activations:
        _, minibatch, microbatch, chunk = action
        state, loss_errors = self.in_flight[minibatch], None
        if state.batch and chunk == 0:
            arrays = (*state.batch.inputs, state.batch.targets)
            inputs = Activations(
                tuple(self.device.put(a[state.pieces[microbatch]]) for a in arrays)
            )
        targets, inputs = inputs.arrays[-1], Activations(inputs.arrays[:-1], inputs.outline)
        outputs, saved = self._stages[chunk].forward(state.weights, inputs, self._context(action))
        if self._role.last and chunk == len(self._stages) - 1:
            model, worker = self._plan.model, self._role.worker
            divisor, scale = (
                self._plan.updates.divisor(worker, minibatch),
                self._scale.of(minibatch),
            )
            total, loss_errors, count = model.loss(outputs, targets, divisor, scale)
            state.gradients.counts[microbatch] = count
            state.losses += filter(None, [self.device.read(total)])
            if microbatch == len(state.pieces) - 1:
                samples = state.pieces[-1].stop
                self._log.loss(worker, minibatch, samples, state.gradients.count, state.losses)
        state.tapes[microbatch, chunk] = _Tape(saved, loss_errors)
        held = sum(len(each.tapes) + len(each.postponed) for each in self.in_flight.values())
        self.held.activations = max(self.held.activations, held)
        return Activations((*outputs.arrays, targets), outputs.outline)

    def _backward(self, action: Action, errors: Activations) -> Activations:
        state, key = self.in_flight[action.minibatch], (action.microbatch, action.chunk)
        tape, stage = state.tapes.pop(key), self._stages[action.chunk]
        given = errors.arrays if tape.errors is None else tape.errors
        count = state.gradients.counts.setdefault(action.microbatch, errors.loss_count)
        context, blocks = self._context(action), self._role.chunks[action.chunk].blocks
        if self._plan.strategy.pipeline.traits.splits_backward:
            postpone = state.postponed.setdefault(key, []).append
            return Activations(
                stage.backward(tape.saved, given, postpone, context), loss_count=count
            )
        with state.gradients.adding(blocks) as room:
            found = stage.backward(tape.saved, given, lambda fill: fill(room), context)
        return Activations(found, loss_count=count)

    def _weight_gradients(self, action: Action) -> None:
        state = self.in_flight[action.minibatch]
        with state.gradients.adding(self._role.chunks[action.chunk].blocks) as room:
            for fill in state.postponed.pop((action.microbatch, action.chunk)):
                fill(room)

    def gradients(self, minibatch: int) -> list[Array]:
        """Of each block, once the minibatch's backward passes are over."""
        return [*map(self.in_flight[minibatch].gradients.total, self._role.blocks)]

    def loss_count(self, minibatch: int) -> float:
        return self.in_flight[minibatch].gradients.count

    def update(self, minibatch: int, norm: float, count: float) -> None:
        """Gives each block's replica what this minibatch adds to it."""
        self._record(minibatch, "backward")
        state, plan, worker = self.in_flight.pop(minibatch), self._plan, self._role.worker
        factor = plan.updates.factor(worker, minibatch, count, norm, self._scale)
        self.held.overflows = self._scale.overflows
        for replica, optimizer, used in zip(
            self.replicas, self._optimizers, state.versions, strict=True
        ):
            gradient = state.gradients.total(replica.block)
            info = GradientInfo(count, state.gradients.unused(replica.block))
            pushed = plan.updates.contribution(
                optimizer, gradient, info, used.values, used.sees, worker, minibatch, factor
            )
            replica.add(gradient, used, pushed)

    def _context(self, action: Action) -> PassContext:
        stream = (self._plan.job.train.seed, self._role.worker, *action[1:3])
        return PassContext(stream, self._between_layers, microbatch=action.microbatch)

    def _between_layers(self) -> None:
        """Not after every one of many tiny layers, which that would slow down."""
        if (now := time.perf_counter()) > self._next_poll:
            self._next_poll = now + _POLL_SECONDS
            self._sync.processor.poll()
            self._log.watch_memory()

    def _record(self, minibatch: int, during: Literal["forward", "backward"]) -> None:
        worker, versions = self._role.worker, self.in_flight[minibatch].versions
        for block, used in zip(self._role.blocks, versions, strict=True):
            self._log.record(
                Use(worker, minibatch, block.index, during, used.sees, used.pulled, used.bound)
            )
