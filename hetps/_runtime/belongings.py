"""All that one rank must not lose: made new or restored here, and from here sent to be saved."""

import math
from typing import Any

import numpy as np

from hetps._devices import HOST, NOWHERE, Array, Device, to_host
from hetps._devices.swap import Mapped
from hetps._layout import Block
from hetps._nn.optimizers import Optimizer
from hetps._nn.scaling import LossScale
from hetps._runtime.blueprint import Blueprint, StageRole
from hetps._runtime.holdings import OPTIMIZER, PAST, WEIGHTS, Counters, Holdings
from hetps._server.hooks import Hook
from hetps._server.replica import Replica
from hetps._server.service import EVALUATOR, Service
from hetps._transport.channel import Allocate


def spare_room(blueprint: Blueprint) -> Device:
    """For copies that training itself does not need. Under a budget they lie in files."""
    memory = blueprint.job.memory
    if not blueprint.model.computes:
        return NOWHERE
    return Mapped(memory.swap_folder) if memory.budget else HOST


def allocator(room: Device) -> Allocate:
    def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape)
        return room.lease(size, dtype).reshape(shape) if size else np.empty(shape, dtype)

    return allocate


class Belongings:
    def __init__(self, blueprint: Blueprint, service: Service, inherited: Holdings) -> None:
        self._blueprint, self._service, self._inherited = blueprint, service, inherited
        self._optimizers: dict[int, Optimizer] = {}
        self._hooks: dict[int, dict[str, Hook]] = {}
        self._replicas: list[Replica] = []
        self._state: dict[str, Array] = {}
        self._scale: LossScale | None = None

    def weights(self, block: Block, span: slice | None = None) -> Array:
        values = self._inherited.blocks[block.index].pop(WEIGHTS, None)
        if values is None:
            values = self._blueprint.starting_weights(block)
            values = values if span is None else values[span].copy()
        return self._service.device.put(values)

    def optimizer(self, block: Block) -> Optimizer:
        if block.index not in self._optimizers:
            blueprint, rank = self._blueprint, self._service.transport.rank
            span = blueprint.stepped_by(rank, block.index) if blueprint.rule.combined else None
            self._optimizers[block.index] = self._inherited.optimizer(
                blueprint, block, self._service.device, span
            )
        return self._optimizers[block.index]

    def hooks(self, block: Block) -> dict[str, Hook]:
        made = self._inherited.hooks(self._blueprint, block, self._service.device)
        return self._hooks.setdefault(block.index, made)

    def adopt(self, replica: Replica) -> Replica:
        past = self._on_device(self._inherited.take(replica.block, PAST))
        replica.restore(past, len(self._blueprint.workers))
        self._replicas.append(replica)
        return replica

    def state(self, role: StageRole) -> dict[str, Array]:
        inherited, self._inherited.state = self._inherited.state, {}
        new = [part for part in self._blueprint.state_of(role) if part.name not in inherited]
        self._state = self._on_device(self._blueprint.starting_state(new) | inherited)
        return self._state

    def loss_scale(self, role: StageRole) -> LossScale:
        self._scale = self._blueprint.loss_scale(role.worker, self._inherited.counters.scaling)
        return self._scale

    def send(self) -> None:
        """At rest. What training will change in place is copied, so that it can go on at once."""
        blueprint, allocate = self._blueprint, allocator(spare_room(self._blueprint))

        def copies(arrays: dict[str, Array]) -> dict[str, Array]:
            made = {name: allocate(values.shape, values.dtype) for name, values in arrays.items()}
            for name, values in arrays.items():
                made[name][...] = to_host(values)
            return made

        changing = {n: v for n, v in self._state.items() if n not in blueprint.model.frozen}
        counters = Counters.of(
            self._optimizers.values(), self._scale.state if self._scale else None
        )
        holdings = Holdings(state=copies(changing), counters=counters)
        for block, optimizer in self._optimizers.items():
            holdings.add(block, OPTIMIZER, copies(optimizer.state))
        for block, hooks in self._hooks.items():
            holdings.add_hooks(block, hooks)
        for replica in self._replicas:
            past = {name: to_host(values) for name, values in replica.past().items()}
            holdings.add(replica.block.index, PAST, past)
        holdings.send(self._service.transport, EVALUATOR)

    def _on_device(self, arrays: dict[str, Array]) -> dict[str, Array]:
        return {name: self._service.device.put(values) for name, values in arrays.items()}
