"""Sends and receives frames and bodies. native/frames.h makes the same messages."""

import functools
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hetps._comm.backends.native import has_own_cores, packed
from hetps._comm.transport.base import BODY, USER, YIELD_SECONDS
from hetps._comm.transport.mpi import MpiTransport
from hetps._core.devices import Array, dtype_name, dtype_named

if TYPE_CHECKING:
    from hetps._comm._native import Context

FRAME_TAG, _BODY_TAG = USER.tag(), BODY.tag()
_FRAME_BYTES = 8 << 10
_HEADER = struct.Struct("HHBBxxq")  # As `Envelope` in C.

Recipes = dict[np.dtype[Any], bytes]
"""For each dtype that the C extension may send: its item size in one byte, and then its name."""


class Envelope(NamedTuple):
    """What a message says of itself."""

    tag: int
    kind: int
    """What the sender passed, for the mailbox to return the same."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def recipe_for(dtype: np.dtype[Any]) -> bytes:
    return bytes([dtype.itemsize]) + dtype_name(dtype).encode()


def open_frame(frame: bytes) -> tuple[Envelope, memoryview]:
    """A frame's envelope, and its data, which is empty if a body follows."""
    length, data_bytes, *_ = _HEADER.unpack_from(frame)
    return _envelope(frame[:length]), memoryview(frame)[length : length + data_bytes]


@functools.lru_cache(maxsize=1024)
def _envelope(encoded: bytes) -> Envelope:
    *_, kind, ndim, tag = _HEADER.unpack_from(encoded)
    shape, name = (
        struct.unpack_from(f"{ndim}q", encoded, _HEADER.size),
        encoded[_HEADER.size + 8 * ndim :],
    )
    return Envelope(tag, kind, shape, dtype_named(name.decode()))


class PythonFrames:
    """What a native `Context` does with frames, for arguments that are known to be valid."""

    def __init__(self, transport: MpiTransport) -> None:
        self._transport = transport

    def send(self, x: Array, dest: int, tag: int, kind: int, lend: bool) -> bool:
        tail = struct.pack(f"{x.ndim}q", *x.shape) + dtype_name(x.dtype).encode()
        length = _HEADER.size + len(tail)
        data = x.tobytes() if length + x.nbytes <= _FRAME_BYTES else b""
        frame = _HEADER.pack(length, len(data), kind, x.ndim, tag) + tail + data
        self._transport.send(np.frombuffer(frame, np.uint8), dest, FRAME_TAG)
        if len(data) < x.nbytes:
            self._transport.send(x.copy(), dest, _BODY_TAG)
        self._transport.poll()
        return True

    def settle(self, lent: object) -> bool:
        return True

    def receive(self, source: int, tag: int, out: None) -> bytes:
        self._receive(frame := np.empty(_FRAME_BYTES, np.uint8), source, FRAME_TAG)
        return frame[: sum(_HEADER.unpack_from(frame.data)[:2])].tobytes()

    def receive_body(self, body: Array, source: int) -> bool:
        self._receive(body, source, _BODY_TAG)
        return True

    def _receive(self, buffer: Array, source: int, tag: int) -> None:
        self._transport.loop.block_on(self._transport.receive(buffer, source, tag))


def best_frames(
    transport: MpiTransport, recipes: Recipes, timeout: Callable[[], float]
) -> "Context | PythonFrames":
    """What sends or receives frames on `transport`, for one thread at a time."""
    if not (endpoint := transport.native().endpoint):
        return PythonFrames(transport)
    from hetps._comm import _native

    def wait(context: "Context") -> None:
        transport.timeout = timeout()
        transport.wait(context.ready, lambda: context.waiting()[:1])

    ranks, tags = packed(range(transport.size)), (FRAME_TAG, _BODY_TAG, 0, 0)
    memory, spin = bytearray(3 * _FRAME_BYTES), has_own_cores(transport)
    return _native.Context(
        endpoint, transport.rank, ranks, tags, memory, recipes, wait, spin, YIELD_SECONDS
    )
