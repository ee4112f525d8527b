"""AccPar's three ways to share a linear or convolution layer among devices.

    type   what is cut        takes      gives      summed within the layer
    I      the batch          BATCH      BATCH      the weights' gradient
    II     input channels     CHANNELS   WHOLE      the output
    III    output channels    WHOLE      CHANNELS   the input's gradient

An activation and its gradient always have the same layout.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import NamedTuple


class TensorLayout(IntEnum):
    """Which part of an activation each device has."""

    LEADER = 0
    """The leader has all of it. Activations enter and leave a stage in this layout."""
    BATCH = 1
    CHANNELS = 2
    WHOLE = 3
    """Every device has all of it."""


TYPES = {
    "I": (TensorLayout.BATCH, TensorLayout.BATCH),
    "II": (TensorLayout.CHANNELS, TensorLayout.WHOLE),
    "III": (TensorLayout.WHOLE, TensorLayout.CHANNELS),
}


class Product(NamedTuple):
    """The sizes of a linear or convolution layer, for choosing its type.

    `entering`, `leaving` and `operations` are per sample. The first two and `weights` are bytes.
    """

    name: str
    inputs: int
    """The number of input channels. `outputs` is that of output channels."""
    outputs: int
    entering: float
    leaving: float
    weights: float
    operations: float


class Fork(NamedTuple):
    """Two branches whose results are added, in the layout of the first."""

    body: "Graph"
    shortcut: "Graph"
    leaving: float


Graph = tuple[Product | Fork, ...]
"""The layers that can be split, in order, with a `Fork` for each residual block."""


def products(graph: Graph) -> list[Product]:
    """All of a graph's linear and convolution layers, those within forks too."""
    inner = ([n] if isinstance(n, Product) else products(n.body + n.shortcut) for n in graph)
    return [product for each in inner for product in each]


class Split(NamedTuple):
    """How one stage is split: each device's share of the work, and each layer's type."""

    shares: Sequence[float]
    types: Mapping[str, str]
    """"I", "II" or "III", by the layer's name."""


def portions(size: int, shares: Sequence[float]) -> list[slice]:
    """Slices of `range(size)` in the ratios of `shares`. None is empty if `size` allows."""
    edges = [round(size * part / sum(shares)) for part in accumulate(shares, initial=0)]
    for n in range(1, len(shares) if size >= len(shares) else 0):
        edges[n] = min(max(edges[n], edges[n - 1] + 1), size - len(shares) + n)
    return [slice(*edge) for edge in pairwise(edges)]
