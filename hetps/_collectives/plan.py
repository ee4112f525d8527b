"""A collective algorithm as data: the steps that each rank takes on the chunks of an array."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class Verb(Enum):
    SEND = auto()
    """Start sending this rank's value of the chunk, and go on."""
    RECEIVE = auto()
    """Wait for the peer's value of the chunk, and take it."""
    REDUCE = auto()
    """Wait for the peer's value of the chunk, and combine it with this rank's."""


class Step(NamedTuple):
    verb: Verb
    chunk: int
    peer: int


@dataclass(frozen=True)
class Plan:
    """One rank's part. It says nothing of sizes: the executor cuts the array and pipelines."""

    chunks: int
    steps: tuple[Step, ...]


Algorithm = Callable[[int, int], Plan]
"""From a rank and the number of ranks to that rank's plan."""
