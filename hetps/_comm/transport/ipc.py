"""GPU memory that other processes of the host can open, by CUDA IPC.

A handle stands for a whole allocation, so these are no part of CuPy's pool. Each is released with
its last array, but not at exit, when another process may still be using it.
"""

import weakref
from collections.abc import Callable

import numpy as np

from hetps._core.devices import Array, Gpu

_OUT_OF_MEMORY = 2  # Of cudaError_t. CuPy has no name for it.


class _Owner:
    """What an array keeps alive."""


def allocate(device: Gpu, nbytes: int) -> tuple[Array, bytes]:
    """New bytes on the GPU, and their handle."""
    runtime = device.cupy.cuda.runtime
    with device.current():
        try:
            start = runtime.malloc(nbytes)
        except runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise MemoryError(f"{device.name} has no room for {nbytes:,} bytes") from None
        return _array(device, start, nbytes, runtime.free), runtime.ipcGetMemHandle(start)


def open_(device: Gpu, handle: bytes, nbytes: int) -> Array:
    """The bytes that another process has allocated. Drop them before that one does."""
    runtime = device.cupy.cuda.runtime
    with device.current():
        return _array(device, runtime.ipcOpenMemHandle(handle), nbytes, runtime.ipcCloseMemHandle)


def _array(device: Gpu, start: int, nbytes: int, release: Callable[[int], object]) -> Array:
    def finalize() -> None:
        with device.current():
            release(start)

    cuda, owner = device.cupy.cuda, _Owner()
    weakref.finalize(owner, finalize).atexit = False
    memory = cuda.UnownedMemory(start, nbytes, owner, device.index)
    array: Array = device.cupy.ndarray((nbytes,), np.uint8, cuda.MemoryPointer(memory, 0))
    return array
