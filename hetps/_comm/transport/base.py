"""The interface of a transport: one rank's end of a network."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from hetps._comm.transport.loop import Future, Loop
from hetps._core.devices import Array

if TYPE_CHECKING:
    from hetps._comm._native import Endpoint

# A wait lets other ranks have the core for `YIELD_SECONDS`, and then sleeps between polls: fair
# on shared cores, and nearly idle when long.
YIELD_SECONDS = 5e-3
NAP_SECONDS = 1e-3

PIECE_BYTES = 4 << 20
"""Longer buffers travel in pieces: Open MPI counts in 32 bits, and a waiting rank stays awake
only while it sees transfers finish."""

Ranks = Callable[[], Iterable[int]]


class Topic:
    """A family of message tags, which keeps one kind of conversation apart from all others.

    Each layer defines its own topics. Their numbers are written out, so that they do not depend on
    the order in which a rank imports its modules.
    """

    COUNT = 24
    _taken: ClassVar[set[int]] = set()

    def __init__(self, number: int) -> None:
        assert number in range(self.COUNT) and number not in self._taken, number  # noqa: PT018
        self._taken.add(number)
        self._number = number

    def tag(self, index: int = 0) -> int:
        """The tag of one of several conversations on this topic."""
        return 4 * (index * self.COUNT + self._number)


USER, HANDSHAKE, SHARE, PLAN, PROBE, CLOSING = map(Topic, range(6))
BODY, SLOTS, ROLL_CALL, GPU_BODY = map(Topic, range(20, 24))

OVERFLOW_OFFSET = 2
"""Added to the tag of a message that goes by MPI in place of a queue in shared memory."""


def reply_tag(tag: int) -> int:
    """For what a transport itself has to tell the sender of messages with `tag`."""
    return tag + 1


def pieces(memory: Array) -> list[Array]:
    if len(memory) <= PIECE_BYTES:
        return [memory]
    return [memory[start : start + PIECE_BYTES] for start in range(0, len(memory), PIECE_BYTES)]


class NativeView(NamedTuple):
    """A transport as the C extension sees it: a part of an endpoint's ranks and tags."""

    endpoint: "Endpoint | None"
    ranks: Sequence[int]
    tag_offset: int
    single_copy: bool
    """Whether the ranks of this host may read and write each other's memory."""


class Transport(ABC):
    """Non-blocking sends and receives between ranks, and the event loop that completes them.

    Buffers are C-contiguous and must be left alone until their transfer is done. Messages with
    the same ranks and tag match in order. A receive may be longer than its message only if
    both are under `PIECE_BYTES`.
    """

    rank: int
    size: int
    hosts: Sequence[str]
    """The name of each rank's host."""
    neighbors: frozenset[int] = frozenset()
    """The other ranks of this host, if they share memory with this one."""
    loop: Loop
    meeting = 0
    """While a handshake by messages waits, its number. All ranks count them alike."""

    @abstractmethod
    def send(self, buffer: Array, dest: int, tag: int) -> Future[None]: ...

    @abstractmethod
    def receive(self, buffer: Array, source: int, tag: int) -> Future[None]: ...

    @abstractmethod
    def poll(self) -> bool:
        """Moves transfers along in the middle of a computation. True if any has finished."""

    @abstractmethod
    def when(self, condition: Callable[[], bool], awaited: Ranks = tuple) -> Future[None]:
        """Polls `condition`, for events in a GPU or in shared memory. A timeout names `awaited`."""

    def peers(self) -> list[int]:
        """All ranks but this one."""
        return [rank for rank in range(self.size) if rank != self.rank]

    def wait_for(self, ready: Callable[[], bool], awaited: Ranks) -> None:
        """Blocks until something outside the loop is `ready`. A timeout names `awaited`."""
        self.loop.block_on(self.when(ready, awaited))

    def native(self) -> NativeView:
        """How the C extension reaches these ranks."""
        return NativeView(None, range(self.size), 0, single_copy=False)
