"""The C extension, whose source is in native/. It trusts its callers' arguments."""

from collections.abc import Callable
from mmap import mmap
from typing import Any

from hetps._core.devices import Array

QUEUE_HEADER_BYTES: int

def kernels() -> list[tuple[str, str]]:
    """The op and dtype of each kernel, by index."""

def read_from(process: int, address: int, buffer: bytearray, /) -> bool:
    """Fills `buffer` from another process's memory, if the system allows it."""

class Transfer:
    """A send or a receive in progress."""

    def done(self) -> bool:
        """Moves it along, and tells whether its buffer is free."""
    def cancel(self) -> None:
        """Withdraws it, unless it has begun."""

class Endpoint:
    """One rank's sends and receives on an MPI communicator, and its queues in shared memory."""

    def __init__(
        self,
        functions: tuple[int, ...],
        handles_are_pointers: bool,
        comm: int,
        byte: int,
        rank: int,
        size: int,
        slot_tag: int,
        overflow_offset: int,
        /,
    ) -> None: ...
    def add_neighbors(
        self, memory: mmap, ranks_and_processes: bytes, single_copy: bool, /
    ) -> None: ...
    def start(self, buffer: Array, peer: int, tag: int, sending: bool, /) -> Transfer: ...
    def has_message(self, neighbor: int, tag: int, /) -> bool: ...
    def unsent(self, withdraw: bool, /) -> set[int]:
        """The peers of the unfinished transfers that nobody waits for."""

class Work:
    """An operation on a context's background thread."""

    def wait(self, seconds: float, /) -> int:
        """Its `Ending`, which is 0 if it is still pending after so long."""

class Context:
    """One rank's state in a process group, or for its frames. It runs one call at a time."""

    def __init__(
        self,
        endpoint: Endpoint | None,
        rank: int,
        ranks: bytes,
        tags: tuple[int, ...],
        memory: memoryview | bytearray | Array,
        recipes: object,
        wait: Callable[[Context], None],
        spin: bool,
        patience: float,
        capacity: int = 0,
        steps: bytes | None = None,
        single_copy: bool = False,
        plans: dict[int, bytes] | None = None,
    ) -> None: ...
    def bind(
        self, general: Callable[..., Any], fail: Callable[[int, BaseException], object], /
    ) -> Callable[..., Any]: ...
    def meet(self, digest: int, /) -> bool: ...
    def run(
        self, operation: bytes, x: Array, out: Array, digest: int, checked: bool, /
    ) -> bool: ...
    def start(
        self, operation: bytes, x: Array, out: Array, opening: int, digest: int, afresh: bool, /
    ) -> Work: ...
    def stop(self) -> None: ...
    def send(self, x: Any, dest: Any, tag: Any, kind: int, lend: bool, /) -> bool:
        """False, with nothing sent, unless the arguments are plain."""
    def settle(self, lent: object, /) -> bool: ...
    def receive(self, source: Any, tag: Any, out: Any, /) -> bool | bytes:
        """True if the next message has the tag and went to `out`; otherwise its frame.

        False, with nothing received, unless the arguments are plain.
        """
    def receive_body(self, body: Array, source: int, /) -> bool: ...
    def ready(self) -> bool:
        """Within `wait`: moves the call along, and tells whether the wait is over."""
    def waiting(self) -> tuple[int, int, int]:
        """The awaited rank or -1, the number of the handshake or 0, and the count of long waits."""
