"""Ordered messages between two ranks: a typed header, then arrays as plain buffers."""

import functools
import socket
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from hetps._comm.transport.base import SHARE, Topic, Transport
from hetps._comm.transport.loop import wait_all
from hetps._core.devices import Array, dtype_name, dtype_named
from hetps._core.errors import HetpsError, InputError

T = TypeVar("T")

Shape = tuple[int, ...]
Allocate = Callable[[Shape, np.dtype[Any]], Array]

# A frame is the length of the header and as much of it as fits; any rest follows on its own.
_FRAME_BYTES = 512
_LENGTH_BYTES = 8


@functools.cache
def _decoder(header_type: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(tuple[header_type, list[tuple[Shape, str]]])


class Channel(Generic[T]):
    """An ordered stream of messages to and from one peer, on one tag of a topic.

    A message is a header, which msgspec encodes, and any number of arrays. `incoming` is the type
    of the headers that this end receives.
    """

    def __init__(
        self, transport: Transport, peer: int, topic: Topic, index: int = 0, incoming: Any = None
    ) -> None:
        self._transport, self._peer, self._tag = transport, peer, topic.tag(index)
        self._decoder = _decoder(incoming)

    def send(self, header: object, *arrays: Array) -> None:
        """Returns at once. The arrays are C-contiguous, and are never written to again."""
        kinds = [(array.shape, dtype_name(array.dtype)) for array in arrays]
        encoded = msgspec.msgpack.encode((header, kinds))
        framed = np.frombuffer(len(encoded).to_bytes(_LENGTH_BYTES) + encoded, np.uint8)
        self._transport.send(framed[:_FRAME_BYTES], self._peer, self._tag)
        if len(framed) > _FRAME_BYTES:
            self._transport.send(framed[_FRAME_BYTES:], self._peer, self._tag)
        for array in arrays:
            self._transport.send(array, self._peer, self._tag)

    async def receive(self, allocate: Allocate = np.empty) -> tuple[T, Sequence[Array]]:
        """The next header and its arrays. One task at a time may wait here."""
        framed = np.empty(_FRAME_BYTES, np.uint8)
        await self._transport.receive(framed, self._peer, self._tag)
        end = _LENGTH_BYTES + int.from_bytes(framed.data[:_LENGTH_BYTES])
        if end > _FRAME_BYTES:
            framed = np.resize(framed, end)
            await self._transport.receive(framed[_FRAME_BYTES:], self._peer, self._tag)
        header, kinds = self._decoder.decode(framed.data[_LENGTH_BYTES:end])
        arrays = [allocate(shape, dtype_named(dtype)) for shape, dtype in kinds]
        await wait_all([self._transport.receive(array, self._peer, self._tag) for array in arrays])
        return header, arrays

    async def receive_into(self, buffer: Array) -> T:
        """The next header, whose one array is written to `buffer`."""
        header, _ = await self.receive(lambda shape, dtype: buffer)
        return header


async def share(transport: Transport, value: T, kind: Any) -> list[T]:
    """Every rank's `value`, of type `kind`, in rank order. For set-up and for errors."""
    channels = [Channel[T](transport, peer, SHARE, incoming=kind) for peer in range(transport.size)]
    for channel in channels:
        channel.send(value)
    replies = await transport.loop.gather(channel.receive() for channel in channels)
    return [header for header, _ in replies]


async def meet(transport: Transport, value: T, kind: Any) -> T:
    """Rank 0's `value`, once every rank has come. It takes two messages a rank, unlike `share`."""
    if transport.rank:
        channel: Channel[T] = Channel(transport, 0, SHARE, incoming=kind)
        channel.send(None)
        return (await channel.receive())[0]
    others = [Channel[None](transport, peer, SHARE) for peer in transport.peers()]
    await transport.loop.gather(other.receive() for other in others)
    for other in others:
        other.send(value)
    return value


def together(transport: Transport, action: Callable[[], T]) -> T:
    """Runs `action` on every rank. If it fails on any, all raise the lowest rank's error."""
    failure = None
    try:
        result = action()
    except (HetpsError, OSError) as error:
        where = f"on {socket.gethostname()}, " if transport.rank else ""
        failure = (isinstance(error, InputError), f"{where}{error}")
    for reported in transport.loop.run(share(transport, failure, tuple[bool, str] | None)):
        if reported:
            raise (InputError if reported[0] else HetpsError)(reported[1])
    return result
