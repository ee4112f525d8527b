"""Puts together what a rank runs: its layers, inside the wrappers that the job calls for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from hetps._core.devices import HOST, Device
from hetps._core.devices.offload import OffloadStore, store_for
from hetps._costmodel.memory_plan import MemoryPlan
from hetps._costmodel.rematerialization import ActivationSegment
from hetps._model.buffers import CopiedBuffers
from hetps._model.interface import Model, Stage, StageChain, state_of
from hetps._model.layout import Block
from hetps._model.memory.boundary import StageBoundary
from hetps._model.memory.offload import OffloadedStage
from hetps._model.memory.recompute import RecomputedStage
from hetps._model.tensor_parallel.group import TensorParallelGroup
from hetps._model.tensor_parallel.sharded import ShardedStage
from hetps._model.tensor_parallel.stage import ReplicatedWeights, TensorParallelStage
from hetps._model.tied import TiedWeights
from hetps._train.plan.ownership import Chunk
from hetps._train.plan.retiming import RetimedStage


def plain(model: Model, layers: range, split: bool) -> Stage:
    """Some layers on one device, with nothing recomputed or offloaded."""
    return StageBuilder(model, split, HOST).build(Chunk(layers, [], {}), None)


@dataclass
class StageBuilder:
    """Builds the stage that runs one chunk on one device.

    From the inside out, that is the layers, recomputation and offloading, the weights that a split
    stage replicates, tied weights, the joining of shards, and the conversion of arrays at the cuts.
    """

    model: Model
    split_backward: bool
    device: Device
    tp_group: TensorParallelGroup | None = None
    types: Mapping[str, str] = field(default_factory=dict)
    """In a split stage, how each layer is split."""
    _store: OffloadStore | None = None

    def build(self, chunk: Chunk, plan: MemoryPlan | None) -> Stage:
        model, (layers, _, sharded_parameters) = self.model, chunk
        stage = self._planned(plan) if plan else self._segment(ActivationSegment(layers), None)
        if self.tp_group:
            split = {f"{name}.weight" for name, kind in self.types.items() if kind != "I"}
            parameters = (each for index in layers for each in model.layers[index].parameters)
            if whole := tuple(each for each in parameters if each.name not in split):
                stage = ReplicatedWeights(stage, Block(0, whole), self.tp_group)
        else:
            # Not in a split stage, whose devices must all choose alike, and save no buffers.
            if plan and plan.has_a_choice:
                stage = RetimedStage(stage, partial(self._retimed, plan), self.device)
            changing = (name for name in self._state(layers) if name in model.buffer_updates)
            if updates := {name: model.buffer_updates[name] for name in changing}:
                stage = CopiedBuffers(stage, updates)
        reaches = model.layers_using.values()
        if any(cut in reach[1:] for reach in reaches for cut in (layers.start, layers.stop)):
            stage = TiedWeights(stage, model.tied_places)
        if sharded_parameters:
            stage = ShardedStage(stage, sharded_parameters)
        return StageBoundary(stage, model.half_dtype, layers.stop == len(model.layers))

    def _planned(self, plan: MemoryPlan) -> Stage:
        stores = (self._offload_store(plan) if each.swap else None for each in plan.segments)
        return StageChain([*map(self._segment, plan.segments, stores)])

    def _retimed(self, plan: MemoryPlan, seconds: list[float]) -> Stage:
        may_swap = plan.settings.swap is None
        swapping = self._offload_store(plan).seconds_per_byte() if may_swap else None
        return self._planned(plan.retimed(np.array(seconds), swapping))

    def _offload_store(self, plan: MemoryPlan) -> OffloadStore:
        self._store = self._store or store_for(self.device, plan.settings.swap_folder)
        return self._store

    def _segment(self, segment: ActivationSegment, store: OffloadStore | None) -> Stage:
        layers = segment.layers
        if self.tp_group:
            stage: Stage = TensorParallelStage(self.model, layers, self.types, self.tp_group)
        else:
            stage = self.model.stage(layers, self.split_backward)
        if segment.recompute:
            state = [] if self.tp_group and self.tp_group.me else self._state(layers)
            buffers = [name for name in state if name not in self.model.frozen]
            stage = RecomputedStage(self._offloaded(stage, None), buffers)
        return self._offloaded(stage, store)

    def _offloaded(self, stage: Stage, store: OffloadStore | None) -> Stage:
        half_dtype = self.model.half_dtype
        return OffloadedStage(stage, half_dtype, store) if half_dtype or store else stage

    def _state(self, layers: range) -> list[str]:
        return [part.name for part in state_of(self.model.layers[index] for index in layers)]
