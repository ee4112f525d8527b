"""The arithmetic of one stage: its forward passes, backward passes and updates."""

from dataclasses import dataclass, field
from typing import Any, Literal

from hetps._data.samples import Samples
from hetps._devices import Array, Reading
from hetps._layout import named
from hetps._nn.loss import cross_entropy
from hetps._nn.model import Context, Values, Weights
from hetps._record import Use
from hetps._runtime.blueprint import Blueprint, StageRole
from hetps._runtime.journal import Journal
from hetps._server.replica import Replica, Version
from hetps._server.service import Service


@dataclass
class _InFlight:
    """A minibatch between its first forward pass and its update. This keeps its weights alive."""

    versions: list[Version]
    weights: Weights
    pieces: list[slice]
    rows: Array
    tapes: dict[int, tuple[Any, Values]] = field(default_factory=dict)
    """By micro-batch; on the last stage, with the gradient of the loss."""
    gradients: list[Array] | None = None
    losses: list[Reading] = field(default_factory=list)


class Passes:
    def __init__(
        self,
        blueprint: Blueprint,
        role: StageRole,
        replicas: list[Replica],
        samples: Samples | None,
        service: Service,
        journal: Journal,
    ) -> None:
        """Only the first and the last stage have `samples`."""
        self._blueprint, self._role, self._replicas = blueprint, role, replicas
        self._samples, self._service, self._journal = samples, service, journal
        self.device = service.device
        self._stage = blueprint.model.stage(role.layers)
        self._optimizers = [blueprint.optimizer() for _ in replicas]
        self.in_flight: dict[int, _InFlight] = {}

    def begin(self, minibatch: int) -> None:
        worker = self._role.worker
        versions = [replica.version(minibatch) for replica in self._replicas]
        self.in_flight[minibatch] = _InFlight(
            versions,
            named(self._role.blocks, (version.values for version in versions)),
            self._blueprint.pieces(worker, minibatch),
            self._blueprint.dealer.rows(worker, minibatch),
        )
        self._record(minibatch, "forward")
        if self._role.last and not self.in_flight[minibatch].pieces:
            self._journal.loss(worker, minibatch, 0, [])

    def forward(self, minibatch: int, microbatch: int, inputs: Values) -> Values:
        state, samples = self.in_flight[minibatch], self._samples
        piece = state.pieces[microbatch]
        if self._role.first:
            assert samples
            batch = samples.inputs(state.rows[piece], self._blueprint.model.dtype)
            inputs = (self.device.put(batch),)
        context = self._context(minibatch, microbatch)
        outputs, tape = self._stage.forward(state.weights, inputs, context)
        errors: Values = ()
        if self._role.last:
            assert samples
            loss, error = cross_entropy(outputs[0], samples.y[state.rows[piece]], len(state.rows))
            state.losses.append(self.device.read(loss))
            errors = (error,)
            if microbatch == len(state.pieces) - 1:
                self._journal.loss(self._role.worker, minibatch, len(state.rows), state.losses)
        state.tapes[microbatch] = (tape, errors)
        return outputs

    def backward(self, minibatch: int, microbatch: int, errors: Values) -> Values:
        state = self.in_flight[minibatch]
        tape, own_errors = state.tapes.pop(microbatch)
        gradients, context = self._buffers(), self._context(minibatch, microbatch)
        views = named(self._role.blocks, gradients)
        errors = self._stage.backward(tape, own_errors or errors, views, context)
        if state.gradients is None:
            state.gradients = gradients
        else:
            for total, part in zip(state.gradients, gradients, strict=True):
                total += part
        return errors

    def update(self, minibatch: int) -> list[Array]:
        """What this minibatch adds to each block."""
        self._record(minibatch, "backward")
        state, worker = self.in_flight.pop(minibatch), self._role.worker
        return [
            self._blueprint.contribution(optimizer, gradient, version.values, worker, minibatch)
            for optimizer, gradient, version in zip(
                self._optimizers, state.gradients or self._buffers(), state.versions, strict=True
            )
        ]

    def _buffers(self) -> list[Array]:
        return [self.device.lease(block.size, block.dtype) for block in self._role.blocks]

    def _context(self, minibatch: int, microbatch: int) -> Context:
        stream = (self._blueprint.job.train.seed, self._role.worker, minibatch, microbatch)
        return Context(stream, self._service.transport.poll)

    def _record(self, minibatch: int, during: Literal["forward", "backward"]) -> None:
        worker, versions = self._role.worker, self.in_flight[minibatch].versions
        for block, used in zip(self._role.blocks, versions, strict=True):
            self._journal.record(
                Use(worker, minibatch, block.index, during, used.sees, used.pulled)
            )
