"""Describes the work and the memory that a model's layers take, independently of any device."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from hetps._core.devices import Array
from hetps._model.tensor_parallel.types import Graph

Pass = Literal["forward", "backward", "to_inputs", "to_weights"]
"""A kind of pass. The last two are the halves of a backward pass that a schedule splits."""

ADD = 3
"""The memory traffic of an addition, in multiples of one array: two reads and a write."""


class OpCost(NamedTuple):
    """The work in one computation of a stage. A simulated device turns it into time."""

    passes: tuple[Pass, ...] = ()
    layers: range = range(0)
    samples: int = 0
    traffic: float = 0
    """Bytes read and written in element-wise work on weights and gradients."""
    redone: float = 0
    """The extra work of recomputation and offloading, as a share of the forward pass."""
    share: float = 1
    """The share of the passes that this device does, in a split stage."""
    stalled: float = 0
    """The seconds in a split stage's collectives, for a simulation that does not run them."""


class LayerCost(NamedTuple):
    """The cost of a layer's forward pass on one sample. All but the first two are bytes."""

    operations: float
    calls: int
    """The number of kernel calls, which does not grow with the samples."""
    traffic: float
    kept: float
    """What it saves for the backward pass, beyond what the layer before it saves."""
    scratch: float
    leaving: float
    """What would cross a cut after it. Infinite if there can be no cut there."""
    carried: float = 0
    """The tied weights that would cross that cut too, once for all samples."""
    workspace: int = 0
    """Scratch space that stops growing with the samples."""


@dataclass(frozen=True, eq=False)
class ModelProfile:
    """The costs of all of a model's layers. Each sequence has one item per layer."""

    labels: Sequence[str]
    sizes: Sequence[LayerCost]
    weights: Sequence[int]
    """The bytes of each layer's parameters. `state` has those of its state."""
    state: Sequence[int]
    entering: float
    """The bytes of one sample's inputs."""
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
        """A digest, by which a measured profile is matched to its model."""
        facts = (list(self.labels), list(self.weights), self.crossing(1).tolist())
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def running_total(values: Array) -> Array:
    """Prefix sums: element n sums the first n values, so a stage's sum is one subtraction."""
    return np.concatenate([[0.0], np.cumsum(values)])
