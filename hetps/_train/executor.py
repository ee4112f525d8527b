"""The arithmetic of one stage: its forward passes, backward passes and updates."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from hetps._comm.group import ProcessGroup
from hetps._core.devices import Array, ScalarFuture
from hetps._data.loader import Loader
from hetps._data.samples import Batch
from hetps._model.gradients import GradientAccumulator
from hetps._model.interface import Activations, Fill, Gradients, PassContext, Weights
from hetps._model.layout import Block, named
from hetps._pipeline.actions import Action, Work
from hetps._sync.messages import GradientInfo
from hetps._sync.record import Use
from hetps._sync.replica import Replica, Version
from hetps._train.context import TrainContext
from hetps._train.data_checks import check_labels

_POLL_SECONDS = 5e-4


@dataclass
class _InFlight:
    """A minibatch between its first forward pass and its update. This keeps its weights alive."""

    versions: list[Version]
    weights: Weights
    pieces: Sequence[slice]
    batch: Batch | None
    gradients: GradientAccumulator
    saved: dict[tuple[int, int], tuple[Any, Gradients | None]] = field(default_factory=dict)
    """By micro-batch and chunk: what `forward` saved, and after the last the loss's gradients."""
    postponed: dict[tuple[int, int], list[Fill]] = field(default_factory=dict)
    """The work on the weights' gradients, where the schedule splits the backward pass."""
    losses: list[ScalarFuture] = field(default_factory=list)


class StageExecutor:
    """Computes one rank's forward passes, backward passes and updates.

    It keeps each minibatch's weights, saved activations and gradients until the minibatch's update.
    Only the first stage reads data, so the targets travel along with the activations.
    """

    def __init__(
        self,
        context: TrainContext,
        replicas: list[Replica],
        loader: Loader | None,
        group: ProcessGroup | None,
    ) -> None:
        """`replicas` are those of the rank's blocks. A split stage has a `group`."""
        self._plan, self._sync, self._log, train_state = context
        self._role = role = self._plan.layout.stages[self._sync.transport.rank]
        self.replicas, self.loader, self.device = replicas, loader, self._sync.device
        self._stages = self._plan.stages(role, group, self.device)
        self._scale, self.state = train_state.loss_scale(role), train_state.state(role)
        self._optimizers = [train_state.optimizer(block) for block in role.blocks]
        self._links = {each.block.index: each.link for each in replicas}
        # A split weight's buffer is looked up before its gradient is known.
        is_final = self._plan.updates.pushes_raw_gradients and not self._plan.job.has_splits
        self._overlaps = is_final and any(link.overlaps for link in self._links.values())
        self._next_poll = 0.0
        self.in_flight: dict[int, _InFlight] = {}
        self._usage = self._log.usage
        self._usage.overflows = self._scale.overflows

    def begin(self, minibatch: int) -> None:
        """Fixes the weights that a minibatch runs on, and fetches its samples."""
        worker = self._role.worker
        versions = [replica.version(minibatch) for replica in self.replicas]
        weights = named(self._role.blocks, (version.values for version in versions)) | self.state
        pieces = self._plan.updates.pieces(worker, minibatch)
        batch = self.loader.take(minibatch) if self.loader and pieces else None
        if batch and self._plan.job.data.is_map_style:  # Arrays have been checked whole.
            rows = self._plan.attempt.sampler.rows(worker, minibatch)
            check_labels(self._plan.model, batch.targets, rows, "the training dataset")
            self._plan.model.check_length(batch.inputs, "the training dataset")
        announce = partial(self._announce, minibatch) if self._overlaps else None
        gradients = GradientAccumulator(self.device, announce, len(pieces))
        self.in_flight[minibatch] = _InFlight(versions, weights, pieces, batch, gradients)
        self._record(minibatch, "forward")
        if self._role.last and not pieces:
            self._log.loss(worker, minibatch, 0, 0, [])
        buffers = {id(each.versions[0].values) for each in self.in_flight.values() if versions}
        self._usage.versions = max(self._usage.versions, len(buffers))

    def run(self, action: Action, given: Activations) -> Activations:
        """Runs a pass on what one neighbour has `given`, and returns what goes to the other."""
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
        state, loss_grads = self.in_flight[minibatch], None
        if state.batch and chunk == 0:
            arrays, piece = (*state.batch.inputs, state.batch.targets), state.pieces[microbatch]
            inputs = Activations(tuple(self.device.put(array[piece]) for array in arrays))
        targets, inputs = inputs.arrays[-1], Activations(inputs.arrays[:-1], inputs.outline)
        outputs, saved = self._stages[chunk].forward(state.weights, inputs, self._context(action))
        if self._role.last and chunk == len(self._stages) - 1:
            worker, scale = self._role.worker, self._scale.of(minibatch)
            divisor = self._plan.updates.divisor(worker, minibatch)
            total, loss_grads, count = self._plan.model.loss(outputs, targets, divisor, scale)
            state.gradients.counts[microbatch] = count
            state.losses += filter(None, [self.device.read(total)])
            if microbatch == len(state.pieces) - 1:
                samples = state.pieces[-1].stop
                self._log.loss(worker, minibatch, samples, state.gradients.count, state.losses)
        state.saved[microbatch, chunk] = saved, loss_grads
        held = sum(len(each.saved) + len(each.postponed) for each in self.in_flight.values())
        self._usage.activations = max(self._usage.activations, held)
        return Activations((*outputs.arrays, targets), outputs.outline)

    def _backward(self, action: Action, grads: Activations) -> Activations:
        state, key = self.in_flight[action.minibatch], (action.microbatch, action.chunk)
        (saved, loss_grads), stage = state.saved.pop(key), self._stages[action.chunk]
        given = grads.arrays if loss_grads is None else loss_grads
        count = state.gradients.counts.setdefault(action.microbatch, grads.loss_count)
        context, blocks = self._context(action), self._role.chunks[action.chunk].blocks
        if self._plan.strategy.pipeline.traits.splits_backward:
            postpone = state.postponed.setdefault(key, []).append
            return Activations(stage.backward(saved, given, postpone, context), loss_count=count)
        with state.gradients.adding(blocks) as emit:
            found = stage.backward(saved, given, emit, context)
        return Activations(found, loss_count=count)

    def _weight_gradients(self, action: Action) -> None:
        state = self.in_flight[action.minibatch]
        with state.gradients.adding(self._role.chunks[action.chunk].blocks) as emit:
            for fill in state.postponed.pop((action.microbatch, action.chunk)):
                emit(fill)

    def gradients(self, minibatch: int) -> list[Array]:
        """The gradient of each block, once the minibatch's backward passes are over."""
        return [*map(self.in_flight[minibatch].gradients.total, self._role.blocks)]

    def loss_count(self, minibatch: int) -> float:
        return self.in_flight[minibatch].gradients.count

    def update(self, minibatch: int, norm: float, count: float) -> None:
        """Gives each block's replica what this minibatch adds to it."""
        uses = self._record(minibatch, "backward")
        state, plan, worker = self.in_flight.pop(minibatch), self._plan, self._role.worker
        factor = plan.updates.factor(worker, minibatch, count, norm, self._scale)
        self._usage.overflows = self._scale.overflows
        blocks = zip(self.replicas, self._optimizers, state.versions, uses, strict=True)
        for replica, optimizer, used, use in blocks:
            gradient = state.gradients.total(replica.block)
            info = GradientInfo(count, state.gradients.unused(replica.block))
            pushed = plan.updates.contribution(optimizer, gradient, info, used.values, use, factor)
            replica.add(gradient, used, pushed)

    def _context(self, action: Action) -> PassContext:
        stream = (self._plan.job.train.seed, self._role.worker, *action[1:3])
        pieces = len(self.in_flight[action.minibatch].pieces)
        return PassContext(
            stream, self._between_layers, None, action.microbatch, self._overlaps, pieces
        )

    def _announce(self, minibatch: int, block: Block, gradient: Array) -> None:
        self._links[block.index].announce(minibatch, gradient)

    def _between_layers(self) -> None:
        """Moves transfers along, but not so often that it would slow down tiny layers."""
        if (now := time.perf_counter()) > self._next_poll:
            self._next_poll = now + _POLL_SECONDS
            self._sync.processor.poll()
            self._log.watch_memory()

    def _record(self, minibatch: int, during: Literal["forward", "backward"]) -> list[Use]:
        worker, uses = self._role.worker, []
        for block, used in zip(self._role.blocks, self.in_flight[minibatch].versions, strict=True):
            use = Use(worker, minibatch, block.index, during, used.sees, used.pulled, used.bound)
            self._log.record(use)
            uses.append(use)
        return uses
