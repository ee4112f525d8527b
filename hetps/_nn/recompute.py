"""Trades a stage's activations for a second forward pass."""

from collections.abc import Sequence
from typing import Any

from hetps._nn.model import Context, Emit, Errors, Stage, Values, Weights


class Recomputed:
    """Keeps only its inputs. The context keys the random numbers, so the rerun draws the same."""

    def __init__(self, stage: Stage, buffers: Sequence[str]) -> None:
        """`buffers` are the state that a forward pass may change."""
        self._stage, self._buffers = stage, buffers

    def forward(self, weights: Weights, inputs: Values, context: Context) -> tuple[Values, Any]:
        # The rerun starts from the same buffers, and its changes to them are thrown away.
        as_before = {**weights, **{name: weights[name].copy() for name in self._buffers}}
        return self._stage.forward(weights, inputs, context)[0], (as_before, inputs)

    def backward(self, tape: Any, errors: Errors, emit: Emit, context: Context) -> Errors:
        weights, inputs = tape
        _, tape = self._stage.forward(weights, inputs, context)
        return self._stage.backward(tape, errors, emit, context)
