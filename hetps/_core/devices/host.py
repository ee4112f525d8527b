"""The `Device` interface, and its implementation for host memory."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hetps._core.devices.meta import MetaArray
from hetps._core.processes import resident_memory

T = TypeVar("T")

Array = NDArray[Any]
"""A NumPy array, or a CuPy array, for which there are no type stubs."""

_CACHE_LINE = 64
_CACHE_BLOCK_BYTES = 128 << 10


class ScalarFuture(NamedTuple):
    """A number that is being copied to the host: poll `arrived`, or `wait` for the value."""

    arrived: Callable[[], bool]
    wait: Callable[[], float]


class Device:
    """Allocates and moves arrays. This base class is the host; `Gpu` overrides it."""

    name = "cpu"

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Array]] = defaultdict(list)

    def current(self) -> AbstractContextManager[object]:
        """A context within which new work goes to this device."""
        return nullcontext()

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        return np.empty(shape, dtype)

    def lease(self, size: int, dtype: DTypeLike) -> Array:
        """A flat buffer from a pool, so that a steady run touches no fresh pages.

        It returns to the pool when its last reference or view is gone, so it is never reused early.
        """
        nbytes = size * np.dtype(dtype).itemsize
        free = self._free[nbytes]
        try:
            storage = free.pop()
        except IndexError:
            storage = self._allocate(nbytes)
        # Behind a memoryview, NumPy makes later views refer to the lease, not to the storage.
        lease = np.frombuffer(storage.data, dtype)
        weakref.finalize(lease, free.append, storage).atexit = False
        return lease

    def _allocate(self, nbytes: int) -> Array:
        padded = np.empty(nbytes + _CACHE_LINE, np.uint8)
        start = -padded.ctypes.data % _CACHE_LINE
        return padded[start : start + nbytes]

    def put(self, array: Array) -> Array:
        """Copies a host array to this device. One that is already there is returned as it is."""
        return array

    def leased_copy(self, array: Array) -> Array:
        """A copy of an array of this device, in a lease."""
        (copy := self.lease(array.size, array.dtype).reshape(array.shape))[...] = array
        return copy

    def read(self, number: Array) -> ScalarFuture | None:
        """Starts copying a scalar to the host, without waiting for the device."""
        return ScalarFuture(lambda: True, lambda: float(number))

    def finish(self) -> None:
        """Waits for the work on the current stream."""

    def timed(self, work: Callable[[], T], clock: Callable[[], float]) -> tuple[T, float]:
        """Runs `work` to its end. It is timed by `clock` on the host, and by events on a GPU."""
        start, result = clock(), work()
        return result, clock() - start

    def hand_over(self) -> None:
        """Has PyTorch's current stream wait for the work on CuPy's. The host does not wait."""

    def used(self) -> int:
        """The bytes that this process has resident, without mapped files. 0 if unknown."""
        try:
            return resident_memory().anonymous
        except OSError:
            return 0


class _MetaDevice(Device):
    """Allocates `MetaArray`s, like PyTorch's "meta" device."""

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        return cast(Array, MetaArray(shape, dtype))

    def lease(self, size: int, dtype: DTypeLike) -> Array:
        return self.empty(size, dtype)

    def read(self, number: Array) -> None:
        """There is no value to read."""


HOST, META = Device(), _MetaDevice()
_NOT_ON_A_GPU = (np.ndarray, np.generic, MetaArray)


def on_gpu(array: Array) -> bool:
    return not isinstance(array, _NOT_ON_A_GPU)


def cache_blocks(flat: Array) -> list[slice]:
    """Slices that each fit the CPU's cache, so that several passes cost one through memory."""
    if not isinstance(flat, np.ndarray):
        return [slice(None)]
    width = _CACHE_BLOCK_BYTES // flat.itemsize
    return [slice(start, start + width) for start in range(0, len(flat), width)]


def to_host(array: Array) -> Array:
    """A host array as it is, or a blocking copy of a GPU array."""
    return cast(Any, array).get() if on_gpu(array) else array


def address(array: Array) -> int:
    return int(cast(Any, array).data.ptr if on_gpu(array) else array.ctypes.data)
