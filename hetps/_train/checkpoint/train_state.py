"""All that one rank must not lose: made new or restored here, and from here sent to be saved."""

import math
from typing import Any

import numpy as np

from hetps._comm.transport.channel import Allocate
from hetps._core.devices import Array, Device, to_host
from hetps._model.layout import Block
from hetps._model.memory.loss_scaling import LossScale
from hetps._model.optimizers import Optimizer
from hetps._sync.context import COORDINATOR, SyncContext
from hetps._sync.hooks import Hook
from hetps._sync.replica import Replica
from hetps._train.checkpoint.state_dict import OPTIMIZER, PAST, WEIGHTS, Counters, LocalStateDict
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.plan.layout import StageRole


def allocator(room: Device) -> Allocate:
    def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape)
        return room.lease(size, dtype).reshape(shape) if size else np.empty(shape, dtype)

    return allocate


class TrainState:
    def __init__(self, plan: ExecutionPlan, sync: SyncContext, inherited: LocalStateDict) -> None:
        self._plan, self._sync, self._inherited = plan, sync, inherited
        self._optimizers: dict[int, Optimizer] = {}
        self._hooks: dict[int, dict[str, Hook]] = {}
        self._replicas: list[Replica] = []
        self._state: dict[str, Array] = {}
        self._scale: LossScale | None = None

    def weights(self, block: Block, span: slice | None = None) -> Array:
        values = self._inherited.blocks[block.index].pop(WEIGHTS, None)
        if values is None:
            values = self._plan.starting_weights(block)
            values = values if span is None else values[span].copy()
        return self._sync.device.put(values)

    def optimizer(self, block: Block) -> Optimizer:
        if block.index not in self._optimizers:
            plan, rank = self._plan, self._sync.transport.rank
            span = plan.layout.stepped_by(rank, block.index) if plan.rule.combined else None
            self._optimizers[block.index] = self._inherited.optimizer(
                plan, block, self._sync.device, span
            )
        return self._optimizers[block.index]

    def hooks(self, block: Block) -> dict[str, Hook]:
        made = self._inherited.hooks(self._plan, block, self._sync.device)
        return self._hooks.setdefault(block.index, made)

    def adopt(self, replica: Replica) -> Replica:
        past = self._on_device(self._inherited.take(replica.block, PAST))
        replica.restore(past, len(self._plan.layout.workers))
        self._replicas.append(replica)
        return replica

    def state(self, role: StageRole) -> dict[str, Array]:
        inherited, self._inherited.state = self._inherited.state, {}
        new = [part for part in role.state if part.name not in inherited]
        self._state = self._on_device(self._plan.starting_state(new) | inherited)
        return self._state

    def loss_scale(self, role: StageRole) -> LossScale:
        self._scale = self._inherited.loss_scale(self._plan, role.worker)
        return self._scale

    def send(self) -> None:
        """At rest. What training will change in place is copied, so that it can go on at once."""
        plan, allocate = self._plan, allocator(self._plan.spare_room())

        def copies(arrays: dict[str, Array]) -> dict[str, Array]:
            made = {name: allocate(values.shape, values.dtype) for name, values in arrays.items()}
            for name, values in arrays.items():
                made[name][...] = to_host(values)
            return made

        changing = {n: v for n, v in self._state.items() if n not in plan.model.frozen}
        counters = Counters.of(
            self._optimizers.values(), self._scale.state if self._scale else None
        )
        local_state = LocalStateDict(state=copies(changing), counters=counters)
        for block, optimizer in self._optimizers.items():
            local_state.add(block, OPTIMIZER, copies(optimizer.state))
        for block, hooks in self._hooks.items():
            local_state.add_hooks(block, hooks)
        for replica in self._replicas:
            past = {name: to_host(values) for name, values in replica.past().items()}
            local_state.add(replica.block.index, PAST, past)
        local_state.send(self._sync.transport, COORDINATOR)

    def _on_device(self, arrays: dict[str, Array]) -> dict[str, Array]:
        return {name: self._sync.device.put(values) for name, values in arrays.items()}
