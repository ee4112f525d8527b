"""Messages between GPUs that do not pass through the host's memory.

`send` does not wait for `recv`, so it leaves a copy of the array on its GPU, and the frame only
describes that. The receiver reads the copy by CUDA IPC, or a CUDA-aware MPI sends it.
"""

from collections import defaultdict, deque
from typing import NamedTuple

import msgspec
import numpy as np

from hetps._comm.transport import ipc
from hetps._comm.transport.base import GPU_BODY
from hetps._comm.transport.mpi import MpiTransport
from hetps._comm.transport.routes import Routes, TransferPath
from hetps._core.devices import Array, Gpu, as_bytes, dtype_name, dtype_named, to_host

SHORTEST_BYTES = 128 << 10  # A shorter array is through the host sooner.

_MOST_OF_THE_MEMORY = 1 / 8
_GRANULE = 2 << 20  # Of CUDA's allocations.
_HEADER_BYTES = 256  # Of a buffer. The first is 1 until the receiver has read the rest.
_TAG = GPU_BODY.tag()


class _Description(NamedTuple):
    """What travels in place of the array. Without a handle, the array follows by MPI."""

    shape: tuple[int, ...]
    dtype: str
    handle: bytes | None
    capacity: int


class GpuMessages:
    """Both ends of such messages, for one rank. Each of the transports is for one thread."""

    def __init__(
        self, device: Gpu, routes: Routes, sender: MpiTransport, receiver: MpiTransport
    ) -> None:
        self.device, self._routes, self._sender, self._receiver = device, routes, sender, receiver
        self._buffers: defaultdict[tuple[int, int], deque[tuple[Array, bytes]]] = defaultdict(deque)
        """With their handles, by destination and capacity. The oldest is read first."""
        self._held = 0
        self._opened: dict[tuple[int, bytes], Array] = {}

    def post(self, array: Array, dest: int) -> Array | None:
        """Copies the array for `dest`, and returns what to send. None if it must go by the host."""
        me, form = self._sender.rank, (array.shape, dtype_name(array.dtype))
        paths = {self._routes.path(me, dest), self._routes.path(dest, me)}
        if array.nbytes < SHORTEST_BYTES or TransferPath.STAGED in paths:
            return None
        with self.device.current():
            try:
                by_mpi = TransferPath.MPI in paths
                buffer, handle = (
                    (array.copy(), None) if by_mpi else self._buffer(dest, array.nbytes)
                )
            except MemoryError:
                return None
            if handle:
                buffer[:1] = 1
                _contents(buffer, array)[...] = array
            self.device.finish()
        if not handle:
            self._sender.send(buffer, dest, _TAG)
            self._sender.poll()
        description = _Description(*form, handle, buffer.nbytes)
        return np.frombuffer(msgspec.msgpack.encode(description), np.uint8)

    def fetch(self, posted: Array, source: int) -> Array:
        """The array that `post` described, as a new one on this rank's GPU."""
        shape, dtype, handle, capacity = msgspec.msgpack.decode(posted.data, type=_Description)
        with self.device.current():
            array = self.device.empty(shape, dtype_named(dtype))
            if handle:
                if (source, handle) not in self._opened:
                    self._opened[source, handle] = ipc.open_(self.device, handle, capacity)
                array[...] = _contents(buffer := self._opened[source, handle], array)
                buffer[:1] = 0
            # MPI knows nothing of streams, and earlier work may still be using the pool's memory.
            self.device.finish()
        if not handle:
            self._receiver.loop.block_on(self._receiver.receive(as_bytes(array), source, _TAG))
        return array

    def close_ipc(self) -> None:
        """Lets go of the other ranks' memory. CUDA forbids them to free it before that."""
        self._opened.clear()

    def _buffer(self, dest: int, nbytes: int) -> tuple[Array, bytes]:
        """One that has been read, or else a new one."""
        granule = max(
            _GRANULE, 1 << nbytes.bit_length() - 3
        )  # Few sizes, a quarter wasted at most.
        capacity = -(-(_HEADER_BYTES + nbytes) // granule) * granule
        buffers = self._buffers[dest, capacity]
        if buffers and not to_host(buffers[0][0][:1])[0]:
            buffers.rotate(-1)
        elif self._held + capacity > self.device.memory * _MOST_OF_THE_MEMORY:
            raise MemoryError
        else:
            buffers.append(ipc.allocate(self.device, capacity))
            self._held += capacity
        return buffers[-1]


def _contents(buffer: Array, like: Array) -> Array:
    return buffer[_HEADER_BYTES:][: like.nbytes].view(like.dtype).reshape(like.shape)
