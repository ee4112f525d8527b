"""What crosses a cut: contiguous arrays, and in 16-bit training narrow ones."""

from typing import Any

import numpy as np

from hetps._devices import Array
from hetps._nn.model import Context, Emit, Errors, Stage, Values, Weights
from hetps._nn.stash import narrowed


class Bounded:
    def __init__(self, stage: Stage, narrow: np.dtype[Any] | None, is_last: bool) -> None:
        """The last stage's outputs go to the loss, not over a cut."""
        self._stage, self._narrow, self._is_last = stage, narrow, is_last

    def forward(self, weights: Weights, inputs: Values, context: Context) -> tuple[Values, Any]:
        inputs = Values(self._entering(inputs.arrays), inputs.outline)
        outputs, tape = self._stage.forward(weights, inputs, context)
        narrow = None if self._is_last else self._narrow
        return Values(_leaving(outputs.arrays, narrow), outputs.outline), tape

    def backward(self, tape: Any, errors: Errors, emit: Emit, context: Context) -> Errors:
        found = self._stage.backward(tape, self._entering(errors), emit, context)
        return _leaving(found, self._narrow)

    def _entering(self, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        """Samples and the loss's errors are rounded too, as if they had crossed a cut."""
        if not self._narrow:
            return arrays
        small = (narrowed(array, self._narrow) for array in arrays)
        return tuple(a.astype(np.float32) if a.dtype == self._narrow else a for a in small)


def _leaving(arrays: tuple[Array, ...], narrow: np.dtype[Any] | None) -> tuple[Array, ...]:
    small = (narrowed(array, narrow) for array in arrays)
    return tuple(array if array.flags.c_contiguous else array.copy() for array in small)
