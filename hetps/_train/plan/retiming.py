"""Replaces the cost model's estimates in a memory plan by the times that the layers really take."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from hetps._core.devices import Device
from hetps._model.interface import Activations, Emit, Gradients, PassContext, Stage, Weights


class RetimedStage:
    """Times its layers in the first passes, and then plans again what to recompute and offload.

    No choice changes the numbers, so it does not matter that the next run may make another.
    """

    _RECORDED = 2  # The first pass is slowed by what it touches for the first time.

    def __init__(self, stage: Stage, plan: Callable[[list[float]], Stage], device: Device) -> None:
        self._stage, self._rebuild, self._device = stage, plan, device
        self._recordings: list[list[float]] = []

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        stage = self._stage
        if len(self._recordings) == self._RECORDED:
            outputs, saved = stage.forward(weights, inputs, context)
            return outputs, (stage, saved)
        seconds, start = [], time.perf_counter()

        def lap() -> None:
            nonlocal start
            self._device.finish()
            seconds.append(time.perf_counter() - start)
            context.poll()
            start = time.perf_counter()

        outputs, saved = stage.forward(weights, inputs, replace(context, poll=lap))
        self._recordings.append(seconds)
        if len(self._recordings) == self._RECORDED:
            self._stage = self._rebuild(np.min(self._recordings, axis=0).tolist())
        return outputs, (stage, saved)

    def backward(self, saved: Any, grads: Gradients, emit: Emit, context: PassContext) -> Gradients:
        stage: Stage = saved[0]
        return stage.backward(saved[1], grads, emit, context)
