"""The state of one rank that a checkpoint must hold."""

import math
from typing import Any

import numpy as np

from hetps._comm.transport.channel import Allocate
from hetps._core.devices import Array, Device, to_host
from hetps._model.layout import Block
from hetps._model.memory.loss_scaling import LossScale
from hetps._model.optimizers import Optimizer
from hetps._sync.compression import Compressor
from hetps._sync.context import COORDINATOR, SyncContext
from hetps._sync.hooks import Hook
from hetps._sync.replica import Replica
from hetps._train.checkpoint import state_dict
from hetps._train.checkpoint.state_dict import WEIGHTS, Counters, LocalStateDict
from hetps._train.evaluation import on_device
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.plan.layout import StageRole


def allocator(device: Device) -> Allocate:
    """Makes the function with which a channel allocates arrays from the pool of `device`."""

    def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape)
        return device.lease(size, dtype).reshape(shape) if size else np.empty(shape, dtype)

    return allocate


class TrainState:
    """Makes a rank's weights, optimizers, hooks and buffers, and keeps track of them.

    Each part is restored from the `inherited` state dict if that has it, and is otherwise new.
    `send` passes their current values to the coordinator, for a checkpoint.
    """

    def __init__(self, plan: ExecutionPlan, sync: SyncContext, inherited: LocalStateDict) -> None:
        self._plan, self._sync, self._saved = plan, sync, inherited
        self._optimizers: dict[int, Optimizer] = {}
        self._hooks: dict[int, dict[str, Hook]] = {}
        self._compressors: dict[int, Compressor] = {}
        self._replicas: list[Replica] = []
        self._state: dict[str, Array] = {}
        self._scale: LossScale | None = None

    def weights(self, block: Block, span: slice | None = None) -> Array:
        values = self._saved.blocks[block.index].pop(WEIGHTS, None)
        if values is None:
            values = self._plan.starting_weights(block)
            values = values if span is None else values[span].copy()
        return self._sync.device.put(values)

    def optimizer(self, block: Block) -> Optimizer:
        if block.index not in self._optimizers:
            plan, rank = self._plan, self._sync.transport.rank
            span = plan.layout.stepped_by(rank, block.index) if plan.rule.combined else None
            optimizer = self._saved.optimizer(plan.updates, block, self._sync.device, span)
            self._optimizers[block.index] = optimizer
        return self._optimizers[block.index]

    def hooks(self, block: Block) -> dict[str, Hook]:
        made = self._saved.hooks(self._plan, block, self._sync.device)
        return self._hooks.setdefault(block.index, made)

    def compressor(self, block: Block) -> Compressor | None:
        if compressor := self._saved.compressor(self._plan, block, self._sync.device):
            self._compressors[block.index] = compressor
        return compressor

    def adopt(self, replica: Replica) -> Replica:
        """Gives a new replica its old versions, and includes it in later checkpoints."""
        past, put = self._saved.take_past(replica.block), self._sync.device.put
        replica.restore({key: put(each) for key, each in past.items()}, len(self._sync.starts))
        self._replicas.append(replica)
        return replica

    def state(self, role: StageRole) -> dict[str, Array]:
        """The stage's buffers and frozen parameters."""
        saved = self._saved.state
        inherited = {part.name: saved.pop(part.name) for part in role.state if part.name in saved}
        new = [part for part in role.state if part.name not in inherited]
        self._state = on_device(self._plan.starting_state(new) | inherited, self._sync.device)
        return self._state

    def loss_scale(self, role: StageRole) -> LossScale:
        self._scale = self._saved.loss_scale(self._plan, role.worker)
        return self._scale

    def send(self) -> None:
        """Sends all to the coordinator. It copies what training changes in place, and returns."""
        plan, room = self._plan, self._plan.spare_room()

        def copy(values: Array) -> Array:
            return room.leased_copy(to_host(values))

        changing = {n: copy(v) for n, v in self._state.items() if n not in plan.model.frozen}
        counters = Counters.of(self._optimizers.values(), self._scale)
        local_state = LocalStateDict(state=changing, counters=counters)
        for block, optimizer in self._optimizers.items():
            local_state.add_optimizer(block, optimizer, copy)
        for block, hooks in self._hooks.items():
            local_state.blocks[block] |= state_dict.hook_slots(hooks)
        for block, compressor in self._compressors.items():
            local_state.add_compressor(block, compressor)
        for replica in self._replicas:
            local_state.add_past(replica.block.index, replica.past())
        local_state.send(self._sync.transport, COORDINATOR)
