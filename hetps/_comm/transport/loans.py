"""Lends arrays to another rank of the same host, which reads them where they were written.

The lender makes its arrays in a `SharedHost`, and sends only their places. It keeps each array, and
leaves it unchanged, until the borrower gives it back.
"""

import contextlib
import mmap
from collections import deque
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from hetps._comm.transport.base import Topic, Transport
from hetps._comm.transport.channel import Allocate, Channel
from hetps._comm.transport.loop import Signal
from hetps._comm.transport.shared_memory import MemoryAddress, MemoryFile
from hetps._core.devices import Array, Device, address, dtype_name, dtype_named
from hetps._core.errors import HetpsError

T = TypeVar("T")

SHORTEST_LOAN_BYTES = 256 << 10  # A shorter array is copied sooner than it is given back.
_RETURNS = Topic(19)  # Apart from the loans, since two ranks may lend to each other.


class _Loan(NamedTuple):
    """Where a flat array lies in shared memory."""

    file: MemoryAddress
    offset: int
    size: int
    dtype: str


class SharedHost(Device):
    """The host's memory, whose long leases can be lent."""

    def __init__(self) -> None:
        super().__init__()
        self._files: dict[range, MemoryFile] = {}
        """By the addresses at which they are mapped."""

    def _allocate(self, nbytes: int) -> Array:
        with contextlib.suppress(OSError):
            file = MemoryFile(nbytes) if nbytes >= SHORTEST_LOAN_BYTES else None
            if file and (memory := file.address.map()):
                storage = np.frombuffer(memory, np.uint8)
                self._files[range(address(storage), address(storage) + nbytes)] = file
                return storage
        return super()._allocate(nbytes)

    def used(self) -> int:
        return super().used() + sum(map(len, self._files))

    def locate(self, flat: Array) -> _Loan | None:
        start = address(flat)
        for span, file in self._files.items():
            if start in span:
                return _Loan(file.address, start - span.start, flat.size, dtype_name(flat.dtype))
        return None


class Lender:
    """The sending end of a channel, which lends a lone array if it can, and else sends a copy."""

    def __init__(
        self, transport: Transport, device: Device, peer: int, topic: Topic, index: int
    ) -> None:
        self._channel, self._loop = Channel[None](transport, peer, topic, index), transport.loop
        self._returns = Channel[None](transport, peer, _RETURNS, index)
        is_near = peer in transport.neighbors
        self._device = device if is_near and isinstance(device, SharedHost) else None
        self._lent: deque[Array] = deque()
        self._returned = Signal()

    def send(self, header: object, *arrays: Array) -> None:
        loan = self._device.locate(arrays[0]) if self._device and len(arrays) == 1 else None
        self._channel.send((header, loan), *(() if loan else arrays))
        if loan:
            self._lent.append(arrays[0])
            if len(self._lent) == 1:
                self._loop.spawn(self._take_back())

    async def settle(self, most: int = 0) -> None:
        """Waits until no more than `most` arrays are still lent."""
        await self._returned.until(lambda: len(self._lent) <= most)

    async def _take_back(self) -> None:
        while self._lent:
            await self._returns.receive()
            self._lent.popleft()
            self._returned.notify()


class Borrower(Generic[T]):
    """The receiving end of a `Lender`. Borrowed arrays are read-only; give them back in order."""

    def __init__(
        self, transport: Transport, peer: int, topic: Topic, index: int, incoming: Any
    ) -> None:
        kind = tuple[incoming, _Loan | None]
        self._channel = Channel[tuple[T, _Loan | None]](transport, peer, topic, index, kind)
        self._returns = Channel[None](transport, peer, _RETURNS, index)
        self._mapped: dict[MemoryAddress, mmap.mmap | None] = {}

    async def receive(self, allocate: Allocate) -> tuple[T, Sequence[Array], bool]:
        """The next header, its arrays, and whether they are borrowed."""
        (header, loan), arrays = await self._channel.receive(allocate)
        if not loan:
            return header, arrays, False
        if loan.file not in self._mapped:
            self._mapped[loan.file] = loan.file.map(mmap.ACCESS_READ)
        if not (memory := self._mapped[loan.file]):
            raise HetpsError(
                "the memory of another rank on this host could not be mapped; raise `ulimit -n`, "
                "or set HETPS_SHARED_MEMORY=0"
            )
        borrowed = np.frombuffer(memory, dtype_named(loan.dtype), loan.size, loan.offset)
        return header, [borrowed], True

    def give_back(self) -> None:
        """Tells the lender that the oldest borrowed array will not be read again."""
        self._returns.send(None)
