"""Puts together what a rank runs: its layers, inside the wrappers that the job calls for."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hetps._cluster.tactics import Tactics
from hetps._cluster.thrift import Segment
from hetps._devices import Device
from hetps._devices.swap import Store, store_for
from hetps._layout import Block
from hetps._nn.boundary import Bounded
from hetps._nn.buffers import CopiedBuffers
from hetps._nn.crew import Crew
from hetps._nn.model import Chain, Context, Emit, Errors, Model, Stage, Values, Weights
from hetps._nn.recompute import Recomputed
from hetps._nn.split_stage import Lent, SplitLayers
from hetps._nn.stash import Stashed
from hetps._nn.tiled import Tiled
from hetps._runtime.ownership import Chunk


def plain(model: Model, layers: range, split: bool) -> Stage:
    """With no savings but those of 16 bits."""
    stage = _stashed(model, model.stage(layers, split), None)
    return _bounded(model, layers, _buffered(model, layers, stage))


class Program:
    """One chunk on one device. From the inside out: layers, savings, lent weights, tiles, cuts."""

    def __init__(self, model: Model, chunk: Chunk, split_backward: bool, device: Device) -> None:
        self._model, self._chunk, self._device = model, chunk, device
        self._layers: Callable[[range], Stage] = partial(model.stage, split=split_backward)
        self._crew: Crew | None = None
        self._types: Mapping[str, str] = {}
        self._store: Store | None = None

    def share_with(self, crew: Crew, types: Mapping[str, str]) -> None:
        self._crew, self._types = crew, types
        self._layers = lambda layers: SplitLayers(self._model, layers, types, crew)

    def build(self, tactics: Tactics | None) -> Stage:
        model, (layers, _, mosaics) = self._model, self._chunk
        stage = self._saving(tactics) if tactics else self._segment(Segment(layers), None)
        # A crew's devices would each measure other times, and must all choose alike.
        if tactics and tactics.has_a_choice and not self._crew:
            stage = _Retimed(stage, partial(self._retimed, tactics), self._device)
        tiled = {f"{name}.weight" for name, kind in self._types.items() if kind != "I"}
        lent = [p for n in layers for p in model.layers[n].parameters if p.name not in tiled]
        if self._crew and lent:
            stage = Lent(stage, Block(0, tuple(lent)), self._crew)
        if not self._crew:  # Split layers keep no buffer on their tapes.
            stage = _buffered(model, layers, stage)
        return _bounded(model, layers, Tiled(stage, mosaics) if mosaics else stage)

    def _saving(self, tactics: Tactics) -> Stage:
        stores = (self._swap_space(tactics) if each.swap else None for each in tactics.segments)
        return Chain([*map(self._segment, tactics.segments, stores)])

    def _retimed(self, tactics: Tactics, seconds: list[float]) -> Stage:
        may_swap = tactics.settings.swap is None
        swapping = self._swap_space(tactics).seconds_per_byte() if may_swap else None
        return self._saving(tactics.retimed(np.array(seconds), swapping))

    def _swap_space(self, tactics: Tactics) -> Store:
        self._store = self._store or store_for(self._device, tactics.settings.swap_folder)
        return self._store

    def _segment(self, segment: Segment, store: Store | None) -> Stage:
        model, stage = self._model, self._layers(segment.layers)
        if segment.recompute:
            state = (part.name for index in segment.layers for part in model.layers[index].state)
            buffers = (
                [] if self._crew and self._crew.me else [n for n in state if n not in model.frozen]
            )
            stage = Recomputed(_stashed(model, stage, None), buffers)
        return _stashed(model, stage, store)


def _bounded(model: Model, layers: range, stage: Stage) -> Stage:
    return Bounded(stage, model.narrow, layers.stop == len(model.layers))


def _buffered(model: Model, layers: range, stage: Stage) -> Stage:
    state = (part.name for index in layers for part in model.layers[index].state)
    updates = {name: model.buffer_updates[name] for name in state if name in model.buffer_updates}
    return CopiedBuffers(stage, updates) if updates else stage


def _stashed(model: Model, stage: Stage, store: Store | None) -> Stage:
    return Stashed(stage, model.narrow, store) if model.narrow or store else stage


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

    def forward(self, weights: Weights, inputs: Values, context: Context) -> tuple[Values, Any]:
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

    def backward(self, tape: Any, errors: Errors, emit: Emit, context: Context) -> Errors:
        stage: Stage = tape[0]
        return stage.backward(tape[1], errors, emit, context)
