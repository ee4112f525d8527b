"""Random samples of a given shape, for measuring speed without a dataset."""

from functools import cached_property

import numpy as np

from hetps._core.devices import Array
from hetps._data.samples import Batch

_DISTINCT = 64


class Synthetic:
    """A source that repeats a few random samples, so that making a minibatch is only a copy."""

    source = "the synthetic data"

    def __init__(self, shape: tuple[int, ...], samples: int, classes: int) -> None:
        self._shape = shape
        self.y = np.arange(samples) % classes

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def _x(self) -> Array:
        return np.random.default_rng(0).standard_normal((_DISTINCT, *self._shape), np.float32)

    def fetch(self, rows: Array, seed: tuple[int, ...]) -> Batch:
        return Batch((self._x[rows % _DISTINCT],), self.y[rows])
