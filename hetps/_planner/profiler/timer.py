"""Times a model's layers on this rank's device.

A stage's pass costs more than its layers do: values are packed, and caches are cold. So each part
of the model is timed whole and in a few pieces, and the difference is the cost of a stage. The
layers' own times then only share out what is left.
"""

import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeVar, get_args

import numpy as np

from hetps._comm.transport.base import Transport
from hetps._core.devices import HOST, Array, Device
from hetps._core.threads import threads_in_use
from hetps._data.samples import Batch
from hetps._model.costs import ADD, OpCost, Pass
from hetps._model.interface import Activations, Fill, Gradients, Model, PassContext, Stage, Weights
from hetps._model.memory.offload import kept_bytes
from hetps._pipeline.processor import RealProcessor
from hetps._train.plan.stages import plain

T = TypeVar("T")

Figures = dict[str, list[float]]
"""The seconds of each pass, and the bytes "kept": for each layer, and last for a stage itself."""

_TRAINING = PassContext((0,))
_PIECES = _COPIES = 4
_LEAST_TRIES, _MOST_TRIES, _ENOUGH_SECONDS = 3, 25, 0.4
_SWEPT_BYTES = range(1 << 20, 64 << 20)


class _PartData(NamedTuple):
    """The arrays that the passes over one part of the model read."""

    copies: deque[Weights]
    """Pairs of weights and gradients. They take turns as a run's do, which caches notice."""
    inputs: Activations
    targets: Array
    gradients: Gradients | None
    """Of the part's outputs. None for the last part, which gets them from the loss."""


class LayerTimer:
    """Times a model's passes on one device. It holds one part at a time, as a job's stages do."""

    def __init__(self, transport: Transport, device: Device, model: Model, slowdown: float) -> None:
        self._processor, self._device = RealProcessor(transport, device), device
        self._model, self._slowdown = model, slowdown
        # CPU time leaves out the wait for a shared core, which the simulator adds by itself.
        alone = device is HOST and threads_in_use() == 1
        self._clock = time.thread_time if alone else time.perf_counter
        self._times: defaultdict[tuple[str, range, bool], list[float]] = defaultdict(list)
        """By pass, layers, and whether it was slowed down as in a run."""

    async def layers(self, parts: Sequence[range], batch: Batch) -> Figures:
        self._times.clear()
        model = self._model
        entering = [Activations(tuple(map(self._device.put, batch.inputs)))]
        for part in parts[:-1]:
            outputs, _ = model.stage(part).forward(self._weights(part), entering[-1], _TRAINING)
            entering.append(outputs)
        gradients, targets, kept = None, self._device.put(batch.targets), [0.0]
        for part, inputs in zip(reversed(parts), reversed(entering), strict=True):
            copies = deque(self._weights(part) for _ in range(_COPIES))
            kept[:0] = kept_bytes(model.stage(part), copies[0], inputs, model.half_dtype)
            gradients = await self._time(part, _PartData(copies, inputs, targets, gradients))
        return {name: self._shared_out(name, parts) for name in get_args(Pass)} | {"kept": kept}

    async def bandwidth(self) -> float:
        """The bytes a second of element-wise work on arrays as large as the weights."""
        nbytes = min(max(sum(self._model.profile.weights), _SWEPT_BYTES[0]), _SWEPT_BYTES[-1])
        arrays = [self._device.put(np.ones(nbytes // 4, np.float32)) for _ in range(9)]
        for turn in range(3 * _LEAST_TRIES):
            three = (arrays[(3 * turn + n) % len(arrays)] for n in range(3))
            await self._timed("add", range(0), True, partial(np.add, *three))
        times = self._times["add", range(0), True]
        return ADD * nbytes / (statistics.median(times) if self._slowdown == 1 else min(times))

    def _weights(self, part: range) -> Weights:
        layers = [self._model.layers[index] for index in part]
        tensors = (each for layer in layers for each in (*layer.parameters, *layer.state))
        return {each.name: self._device.put(self._model.initial(each).copy()) for each in tensors}

    def _spans(self, part: range) -> list[range]:
        """Single layers, wherever the model can be cut."""
        stops = (n + 1 for n in part if math.isfinite(self._model.profile.sizes[n].leaving))
        return [range(*edge) for edge in pairwise([part.start, *stops])]

    def _pieces(self, part: range) -> list[range]:
        """The part, cut into a few ranges of about equally many operations."""
        spans, sizes = self._spans(part), self._model.profile.sizes
        done = np.cumsum([sum(1 + sizes[n].operations for n in span) for span in spans])
        ends = np.searchsorted(done, done[-1] * np.arange(1, _PIECES) / _PIECES)
        stops = sorted({part.start, *(spans[n].stop for n in ends), part.stop})
        return [range(*edge) for edge in pairwise(stops)]

    async def _time(self, part: range, data: _PartData) -> Gradients:
        for _ in range(_LEAST_TRIES):
            for split in (False, True):
                gradients = await self._passes(self._spans(part), data, split, slowed=False)
        enough = time.perf_counter() + _ENOUGH_SECONDS * self._slowdown
        for tries in range(_MOST_TRIES):
            if tries >= _LEAST_TRIES and time.perf_counter() > enough:
                break
            for spans in ([part], self._pieces(part)):
                for split in (False, True):
                    await self._passes(spans, data, split, slowed=True)
        return gradients

    def _shared_out(self, name: str, parts: Sequence[range]) -> list[float]:
        """One pass's seconds for each layer, and last the fixed cost of a stage."""

        def slowed(span: range) -> float:
            times = self._times[name, span, True]
            return statistics.fmean(times) if self._slowdown == 1 else min(times)  # As a run does.

        pieces = [piece for part in parts for piece in self._pieces(part)]
        extra = sum(map(slowed, pieces)) - sum(map(slowed, parts))
        of_a_stage = min(max(0, extra / max(1, len(pieces) - len(parts))), *map(slowed, parts))
        seconds = [0.0] * len(self._model.layers)
        for part in parts:
            alone = {span: min(self._times[name, span, False]) for span in self._spans(part)}
            for span, own in alone.items():
                seconds[span[-1]] = (slowed(part) - of_a_stage) * own / (sum(alone.values()) or 1)
        return [*seconds, of_a_stage]

    async def _passes(
        self, spans: Sequence[range], data: _PartData, split: bool, slowed: bool
    ) -> Gradients:
        stages = [plain(self._model, span, split) for span in spans]
        values, gradients, saved = data.inputs, data.gradients or (), []
        data.copies.rotate(2)
        weights, weight_gradients = data.copies[0], data.copies[1]

        def forward(stage: Stage) -> None:
            nonlocal values, gradients
            values, own = stage.forward(weights, values, _TRAINING)
            saved.append(own)
            if stage is stages[-1] and data.gradients is None:
                gradients = self._model.loss(values, data.targets, len(data.targets))[1]

        def fill_now(*fills: Fill) -> None:
            for fill in fills:
                fill(weight_gradients)

        for span, stage in zip(spans, stages, strict=True):
            await self._timed("forward", span, slowed, partial(forward, stage))
        name = "to_inputs" if split else "backward"
        for span, stage in zip(reversed(spans), reversed(stages), strict=True):
            later: list[Fill] = []
            emit = later.append if split else fill_now
            backward = partial(stage.backward, saved.pop(), gradients, emit, _TRAINING)
            gradients = await self._timed(name, span, slowed, backward)
            if split:
                await self._timed("to_weights", span, slowed, partial(fill_now, *later))
        return gradients

    async def _timed(self, name: str, span: range, slowed: bool, work: Callable[[], T]) -> T:
        def timed() -> T:
            result, seconds = self._device.timed(work, self._clock)
            self._times[name, span, slowed].append(seconds)
            return result

        return await self._processor.compute(timed, OpCost(), self._slowdown if slowed else 1)
