"""Gives each micro-batch its own copy of the buffers that a forward pass changes."""

from collections.abc import Mapping
from typing import Any

from hetps._core.devices import Array
from hetps._model.interface import (
    Activations,
    BufferUpdate,
    Emit,
    Gradients,
    PassContext,
    Stage,
    Weights,
)


class CopiedBuffers:
    """Wraps a stage, so that later micro-batches cannot change a buffer that a pass saved.

    A buffer whose update ignores the samples, such as a step counter or the vectors of spectral
    norm, changes once for each minibatch, as in a plain loop: every micro-batch starts from the
    same value, and only the first one's result is kept.
    """

    def __init__(self, stage: Stage, updates: Mapping[str, BufferUpdate]) -> None:
        self._stage, self._updates = stage, updates
        self._at_start: dict[str, Array] = {}
        self._latest: dict[str, Array] = {}
        """The copy that each buffer last took its value from."""

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        once = [name for name, update in self._updates.items() if update == "per minibatch"]
        if not context.microbatch:
            self._at_start = {name: weights[name].copy() for name in once}
        own = {name: self._at_start.get(name, weights[name]).copy() for name in self._updates}
        outputs, saved = self._stage.forward({**weights, **own}, inputs, context)
        self._latest |= {n: own[n] for n in own if not (context.microbatch and n in once)}
        self._write_back(own, weights)
        return outputs, (saved, own, weights)

    def backward(self, saved: Any, grads: Gradients, emit: Emit, context: PassContext) -> Gradients:
        saved, own, weights = saved
        found = self._stage.backward(saved, grads, emit, context)
        self._write_back(own, weights)  # torch.utils.checkpoint has run its layers again.
        return found

    def _write_back(self, own: Weights, weights: Weights) -> None:
        for name, values in own.items():
            if self._latest[name] is values:
                weights[name][...] = values
