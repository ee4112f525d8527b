"""What one rank can do: send, receive and compute. MPI and the simulator both provide it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import IntEnum, auto
from typing import TypeVar

from hetps._comm.transport.loop import Future, Loop
from hetps._core.devices import Array
from hetps._model.costs import OpCost

T = TypeVar("T")

# A wait spins, then lets other ranks have the core, then sleeps: quick on free cores, fair on
# shared ones, and nearly idle when long.
SPIN_SECONDS = 20e-6
YIELD_SECONDS = 5e-3
NAP_SECONDS = 1e-3


class Topic(IntEnum):
    """Keeps conversations between the same two ranks apart."""

    USER = auto()
    OPENING = auto()
    SHARE = auto()
    PLAN = auto()
    ACTIVATION = auto()
    GRADIENT = auto()
    REQUEST = auto()
    ORDER = auto()
    SNAPSHOT = auto()
    PUBLICATION = auto()
    JOURNAL = auto()
    CONTROL = auto()
    PROBE = auto()
    NORM = auto()
    STATE = auto()
    ACTION = auto()
    CHECKPOINT = auto()
    CLOSING = auto()

    def tag(self, index: int = 0) -> int:
        """The tag of one of several conversations on this topic."""
        return 2 * (index * _TOPICS + self)


_TOPICS = len(Topic)


def reply_tag(tag: int) -> int:
    """For what a transport itself has to tell the sender of messages with `tag`."""
    return tag + 1


class Transport(ABC):
    """One rank's end of a network.

    Buffers are C-contiguous and must be left alone until their transfer is done. Messages with
    the same ranks and tag match in order. A receive may be longer than its message only if
    both are under `PIECE_BYTES`.
    """

    rank: int
    size: int
    loop: Loop

    @abstractmethod
    def send(self, buffer: Array, dest: int, tag: int) -> Future[None]: ...

    @abstractmethod
    def receive(self, buffer: Array, source: int, tag: int) -> Future[None]: ...

    @abstractmethod
    def poll(self) -> bool:
        """Moves transfers along in the middle of a computation. True if any has finished."""

    @abstractmethod
    def when(self, condition: Callable[[], bool]) -> Future[None]:
        """For what happens in a GPU or in another process: `condition` is polled."""

    @abstractmethod
    async def compute(self, work: Callable[[], T], op_cost: OpCost, slowdown: float = 1.0) -> T:
        """Runs `work` as a device `slowdown` times slower would. `op_cost` is for the simulator."""


PIECE_BYTES = 4 << 20
"""Longer buffers travel in pieces: Open MPI counts in 32 bits, and a waiting rank stays awake
only while it sees transfers finish."""


def pieces(memory: Array) -> list[Array]:
    if len(memory) <= PIECE_BYTES:
        return [memory]
    return [memory[start : start + PIECE_BYTES] for start in range(0, len(memory), PIECE_BYTES)]
