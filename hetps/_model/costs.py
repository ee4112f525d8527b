"""How much work and memory a model's layers take, whatever device they run on."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from hetps._core.devices import Array
from hetps._model.tensor_parallel.types import Graph

Pass = Literal["forward", "backward", "to_inputs", "to_weights"]
"""The last two are the halves of a backward pass, for a schedule that splits it."""

ADD = 3
"""Adding two arrays reads both and writes one: so many times their bytes in traffic."""


class OpCost(NamedTuple):
    """What a computation amounts to. A simulated device turns it into time."""

    passes: tuple[Pass, ...] = ()
    layers: range = range(0)
    samples: int = 0
    traffic: float = 0
    """Bytes read and written in element-wise work on weights and gradients."""
    redone: float = 0
    """Recomputing and swapping, as a share of the forward pass."""
    share: float = 1
    """Of the passes, for one device of a split stage."""
    stalled: float = 0
    """Seconds for a split stage's collectives, where a simulation has no arrays to run them on."""


class LayerCost(NamedTuple):
    """A layer's forward pass on one sample. All but the first two are in bytes."""

    operations: float
    calls: int
    """Of kernels, however many samples there are."""
    traffic: float
    kept: float
    """For the backward pass, beyond what the layer before it keeps."""
    scratch: float
    leaving: float
    """What would cross a cut after it. Infinite where there can be no cut."""
    carried: float = 0
    """Tied weights that would cross that cut too, once for all samples."""
    workspace: int = 0
    """Scratch space that stops growing with the samples."""


@dataclass(frozen=True, eq=False)
class ModelProfile:
    labels: Sequence[str]
    sizes: Sequence[LayerCost]
    weights: Sequence[int]
    """Each layer's, in bytes, as is `state`."""
    state: Sequence[int]
    entering: float
    """The bytes of one sample."""
    graphs: Callable[[], Sequence[Graph | None]] = list
    """Each layer's linear and convolution layers; None for one that cannot be split."""

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def columns(self) -> dict[str, Array]:
        """Each field of `LayerCost`, and the weights and the state, by layer."""
        sizes = dict(zip(LayerCost._fields, np.array(self.sizes, float).T, strict=True))
        return sizes | {key: np.array(getattr(self, key), float) for key in ("weights", "state")}

    def crossing(self, samples: float) -> Array:
        """The bytes that enter each layer, and last those that leave the model."""
        leaving = samples * self.columns["leaving"] + self.columns["carried"]
        return np.concatenate([[samples * self.entering], leaving])

    @property
    def fingerprint(self) -> str:
        facts = (list(self.labels), list(self.weights), self.crossing(1).tolist())
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def running_total(values: Array) -> Array:
    """Element n sums the first n values, so that any stage's sum is one subtraction."""
    return np.concatenate([[0.0], np.cumsum(values)])
