"""Activation recomputation, which saves memory at the cost of a second forward pass."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hetps._model.interface import (
    Activations,
    Emit,
    Gradients,
    PassContext,
    Stage,
    Weights,
    as_it_is,
    discard,
)


class RecomputedStage:
    """Wraps a stage to save only its inputs, like `torch.utils.checkpoint`.

    The pass's context seeds the random numbers, so the second forward pass draws the same ones.
    """

    def __init__(self, stage: Stage, buffers: Sequence[str]) -> None:
        """`buffers` are the state that a forward pass may change."""
        self._stage, self._buffers = stage, buffers

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        # The rerun starts from the same buffers, and its changes to them are thrown away.
        as_before = {name: weights[name].copy() for name in self._buffers}
        kept = [*map(context.keep or as_it_is, inputs.arrays)]
        outputs, _ = self._stage.forward(weights, inputs, replace(context, keep=discard))
        return outputs, (weights, as_before, kept, inputs.outline)

    def backward(self, saved: Any, grads: Gradients, emit: Emit, context: PassContext) -> Gradients:
        weights, as_before, kept, outline = saved
        inputs = Activations(tuple(each() for each in kept), outline)
        _, saved = self._stage.forward({**weights, **as_before}, inputs, context)
        return self._stage.backward(saved, grads, emit, context)
