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
    """The first has all of it. So it enters a stage, and leaves it."""
    BATCH = 1
    CHANNELS = 2
    WHOLE = 3


TYPES = {
    "I": (TensorLayout.BATCH, TensorLayout.BATCH),
    "II": (TensorLayout.CHANNELS, TensorLayout.WHOLE),
    "III": (TensorLayout.WHOLE, TensorLayout.CHANNELS),
}


class Product(NamedTuple):
    """A linear or convolution layer. Bytes are of one sample, but for those of the weights."""

    name: str
    inputs: int
    """Channels, as `outputs` are."""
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


def products(graph: Graph) -> list[Product]:
    inner = ([n] if isinstance(n, Product) else products(n.body + n.shortcut) for n in graph)
    return [product for each in inner for product in each]


class Split(NamedTuple):
    """Of one stage."""

    shares: Sequence[float]
    types: Mapping[str, str]
    """By the layer's name."""


def portions(size: int, shares: Sequence[float]) -> list[slice]:
    """Of `range(size)`, in these ratios. None is empty unless there are too few to go round."""
    edges = [round(size * part / sum(shares)) for part in accumulate(shares, initial=0)]
    for n in range(1, len(shares) if size >= len(shares) else 0):
        edges[n] = min(max(edges[n], edges[n - 1] + 1), size - len(shares) + n)
    return [slice(*edge) for edge in pairwise(edges)]
