"""Times a model's layers on this rank's device."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar, get_args

import numpy as np

from hetps._api.cores import threads_in_use
from hetps._costs import ADD, Effort, Pass
from hetps._data.samples import Batch
from hetps._devices import HOST, Array, Device
from hetps._nn.model import Context, Errors, Fill, Model, Values, Weights
from hetps._transport.base import Transport

T = TypeVar("T")

Figures = dict[str, list[float]]
"""By layer: the seconds of each pass, and the bytes "kept"."""

_TRAINING = Context((0,))
_LEAST_TRIES, _MOST_TRIES, _ENOUGH_SECONDS = 3, 25, 0.4
_SWEPT_BYTES = range(1 << 20, 256 << 20)


class Stopwatch:
    """Holds one part of the model at a time, so it needs no more memory than the job's stages do.

    Alone, a layer pays for entering and leaving a stage. So the layers' own times only share out
    the time of the whole part, which is taken as in a run, with the pauses of an emulated device.
    """

    def __init__(self, transport: Transport, device: Device, model: Model, slowdown: float) -> None:
        self._transport, self._device = transport, device
        self._model, self._slowdown = model, slowdown
        # CPU time leaves out the wait for a shared core, which the simulator adds by itself.
        alone = device is HOST and threads_in_use() == 1
        self._clock = time.thread_time if alone else time.perf_counter

    async def layers(self, parts: Sequence[range], batch: Batch) -> Figures:
        figures: Figures = {
            key: [0.0] * len(self._model.layers) for key in (*get_args(Pass), "kept")
        }
        entering = [Values(tuple(map(self._device.put, batch.inputs)))]
        for part in parts[:-1]:
            stage = self._model.stage(part)
            entering.append(stage.forward(self._weights(part), entering[-1], _TRAINING)[0])
        errors, self._targets = None, self._device.put(batch.targets)
        for part, inputs in zip(reversed(parts), reversed(entering), strict=True):
            errors = await self._part(part, inputs, errors, figures)
        return figures

    async def bandwidth(self) -> float:
        """Of element-wise work on arrays as large as the weights, in bytes a second."""
        nbytes = min(max(sum(self._model.anatomy.weights), _SWEPT_BYTES[0]), _SWEPT_BYTES[-1])
        arrays = [self._device.put(np.ones(nbytes // 4, np.float32)) for _ in range(4)]
        times = []
        for turn in range(3 * _LEAST_TRIES):
            one, other, out = (arrays[(turn + n) % len(arrays)] for n in range(3))
            times.append((await self._timed(True, np.add, one, other, out))[1])
        return ADD * nbytes / statistics.median(times)

    def _weights(self, part: range) -> Weights:
        layers = [self._model.layers[index] for index in part]
        tensors = (each for layer in layers for each in (*layer.parameters, *layer.state))
        return {each.name: self._device.put(self._model.initial(each).copy()) for each in tensors}

    async def _part(
        self, part: range, inputs: Values, errors: Errors | None, figures: Figures
    ) -> Errors:
        weights, sizes = self._weights(part), self._model.anatomy.sizes
        gradients = {name: values.copy() for name, values in weights.items()}
        figures["kept"][part.start : part.stop] = self._model.kept(part, weights, inputs)
        stops = [index + 1 for index in part if math.isfinite(sizes[index].leaving)]
        spans = [range(*edge) for edge in pairwise([part.start, *stops])]
        times: dict[tuple[str, range, bool], list[float]] = defaultdict(list)

        async def there_and_back(spans: Sequence[range], whole: bool, split: bool) -> Errors:
            async def timed(name: str, span: range, work: Callable[..., T], *given: object) -> T:
                result, seconds = await self._timed(whole, work, *given)
                times[name, span, whole].append(seconds)
                return result

            def forward(span: range, values: Values) -> tuple[Values, object, Errors | None]:
                values, tape = stages[span].forward(weights, values, _TRAINING)
                if span.stop < len(sizes):
                    return values, tape, errors
                return values, tape, self._model.loss(values, self._targets, len(self._targets))[1]

            stages = {span: self._model.stage(span, split) for span in spans}
            values, tapes, back = inputs, [], None
            for span in spans:
                values, tape, back = await timed(
                    "split" if split else "forward", span, forward, span, values
                )
                tapes.append(tape)
            for span in reversed(spans):
                fills: list[Fill] = []
                emit = fills.append if split else lambda fill: fill(gradients)
                name = "to_inputs" if split else "backward"
                back = await timed(
                    name, span, stages[span].backward, tapes.pop(), back, emit, _TRAINING
                )
                if split:
                    await timed("to_weights", span, _run_all, fills, gradients)
            assert back is not None
            return back

        result = await there_and_back([part], False, False)  # Warms up.
        times.clear()
        start = time.perf_counter()
        for tries in range(_MOST_TRIES):
            if (
                tries >= _LEAST_TRIES
                and time.perf_counter() - start > _ENOUGH_SECONDS * self._slowdown
            ):
                break
            for split in (False, True):
                await there_and_back([part], True, split)
                if tries < _LEAST_TRIES:
                    await there_and_back(spans, False, split)
        for name in get_args(Pass):
            alone = [min(times[name, span, False]) for span in spans]
            scale = statistics.median(times[name, part, True]) / sum(alone)
            for span, seconds in zip(spans, alone, strict=True):
                figures[name][span[-1]] = scale * seconds
        return result

    async def _timed(
        self, as_in_a_run: bool, work: Callable[..., T], *given: object
    ) -> tuple[T, float]:
        def timed() -> tuple[T, float]:
            start = self._clock()
            result = work(*given)
            self._device.finish()
            return result, self._clock() - start

        return (
            await self._transport.compute(timed, Effort(), self._slowdown)
            if as_in_a_run
            else timed()
        )


def _run_all(fills: list[Fill], gradients: dict[str, Array]) -> None:
    for fill in fills:
        fill(gradients)
