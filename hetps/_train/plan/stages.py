"""Puts together what a rank runs: its layers, inside the wrappers that the job calls for."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hetps._core.devices import Device
from hetps._core.devices.offload import OffloadStore, store_for
from hetps._costmodel.memory_plan import MemoryPlan
from hetps._costmodel.rematerialization import ActivationSegment
from hetps._model.buffers import CopiedBuffers
from hetps._model.interface import (
    Activations,
    Emit,
    Gradients,
    Model,
    PassContext,
    Stage,
    StageChain,
    Weights,
)
from hetps._model.layout import Block
from hetps._model.memory.boundary import StageBoundary
from hetps._model.memory.offload import OffloadedStage
from hetps._model.memory.recompute import RecomputedStage
from hetps._model.tensor_parallel.group import TensorParallelGroup
from hetps._model.tensor_parallel.sharded import ShardedStage
from hetps._model.tensor_parallel.stage import ReplicatedWeights, TensorParallelStage
from hetps._train.plan.ownership import Chunk


def plain(model: Model, layers: range, split: bool) -> Stage:
    """With no savings but those of 16 bits."""
    stage = _stashed(model, model.stage(layers, split), None)
    return _bounded(model, layers, _buffered(model, layers, stage))


def whole(model: Model, parts: Iterable[range], split: bool) -> Stage:
    """The whole model in one process, cut into `parts` as some worker cuts it."""
    return StageChain([plain(model, layers, split) for layers in parts])


class StageBuilder:
    """One chunk on one device. From the inside out: layers, savings, lent weights, tiles, cuts."""

    def __init__(self, model: Model, chunk: Chunk, split_backward: bool, device: Device) -> None:
        self._model, self._chunk, self._device = model, chunk, device
        self._layers: Callable[[range], Stage] = partial(model.stage, split=split_backward)
        self._tp_group: TensorParallelGroup | None = None
        self._types: Mapping[str, str] = {}
        self._store: OffloadStore | None = None

    def share_with(self, tp_group: TensorParallelGroup, types: Mapping[str, str]) -> None:
        self._tp_group, self._types = tp_group, types
        self._layers = lambda layers: TensorParallelStage(self._model, layers, types, tp_group)

    def build(self, memory_plan: MemoryPlan | None) -> Stage:
        model, (layers, _, sharded_parameters) = self._model, self._chunk
        stage = (
            self._saving(memory_plan)
            if memory_plan
            else self._segment(ActivationSegment(layers), None)
        )
        # A crew's devices would each measure other times, and must all choose alike.
        if memory_plan and memory_plan.has_a_choice and not self._tp_group:
            stage = _Retimed(stage, partial(self._retimed, memory_plan), self._device)
        sharded = {f"{name}.weight" for name, kind in self._types.items() if kind != "I"}
        lent = [p for n in layers for p in model.layers[n].parameters if p.name not in sharded]
        if self._tp_group and lent:
            stage = ReplicatedWeights(stage, Block(0, tuple(lent)), self._tp_group)
        if not self._tp_group:  # Split layers keep no buffer on their tapes.
            stage = _buffered(model, layers, stage)
        return _bounded(
            model, layers, ShardedStage(stage, sharded_parameters) if sharded_parameters else stage
        )

    def _saving(self, memory_plan: MemoryPlan) -> Stage:
        stores = (
            self._swap_space(memory_plan) if each.swap else None for each in memory_plan.segments
        )
        return StageChain([*map(self._segment, memory_plan.segments, stores)])

    def _retimed(self, memory_plan: MemoryPlan, seconds: list[float]) -> Stage:
        may_swap = memory_plan.settings.swap is None
        swapping = self._swap_space(memory_plan).seconds_per_byte() if may_swap else None
        return self._saving(memory_plan.retimed(np.array(seconds), swapping))

    def _swap_space(self, memory_plan: MemoryPlan) -> OffloadStore:
        self._store = self._store or store_for(self._device, memory_plan.settings.swap_folder)
        return self._store

    def _segment(self, segment: ActivationSegment, store: OffloadStore | None) -> Stage:
        model, stage = self._model, self._layers(segment.layers)
        if segment.recompute:
            state = (part.name for index in segment.layers for part in model.layers[index].state)
            buffers = (
                []
                if self._tp_group and self._tp_group.me
                else [n for n in state if n not in model.frozen]
            )
            stage = RecomputedStage(_stashed(model, stage, None), buffers)
        return _stashed(model, stage, store)


def _bounded(model: Model, layers: range, stage: Stage) -> Stage:
    return StageBoundary(stage, model.half_dtype, layers.stop == len(model.layers))


def _buffered(model: Model, layers: range, stage: Stage) -> Stage:
    state = (part.name for index in layers for part in model.layers[index].state)
    updates = {name: model.buffer_updates[name] for name in state if name in model.buffer_updates}
    return CopiedBuffers(stage, updates) if updates else stage


def _stashed(model: Model, stage: Stage, store: OffloadStore | None) -> Stage:
    return OffloadedStage(stage, model.half_dtype, store) if model.half_dtype or store else stage


class _Retimed:
    """Records its layers' times in the first passes, and then chooses its segments again.

    No choice changes the numbers, so it does not matter that the next run may make another.
    """

    _RECORDED = 2  # The first pass is slowed by what it touches for the first time.

    def __init__(
        self, stage: Stage, rebuild: Callable[[list[float]], Stage], device: Device
    ) -> None:
        self._stage, self._rebuild, self._device = stage, rebuild, device
        self._recordings: list[list[float]] = []

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        stage = self._stage
        if len(self._recordings) == self._RECORDED:
            outputs, tape = stage.forward(weights, inputs, context)
            return outputs, (stage, tape)
        seconds, start = [], time.perf_counter()

        def lap() -> None:
            nonlocal start
            self._device.finish()
            seconds.append(time.perf_counter() - start)
            context.poll()
            start = time.perf_counter()

        outputs, tape = stage.forward(weights, inputs, replace(context, poll=lap))
        self._recordings.append(seconds)
        if len(self._recordings) == self._RECORDED:
            self._stage = self._rebuild(np.min(self._recordings, axis=0).tolist())
        return outputs, (stage, tape)

    def backward(self, tape: Any, errors: Gradients, emit: Emit, context: PassContext) -> Gradients:
        stage: Stage = tape[0]
        return stage.backward(tape[1], errors, emit, context)
