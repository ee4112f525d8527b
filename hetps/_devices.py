"""Arrays: views of the user's arrays and tensors, and the pool that large buffers come from."""

import functools
import sys
import weakref
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hetps._errors import HetpsError

Array = NDArray[Any]

_CACHE_LINE = 64


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Cached, because NumPy takes microseconds over it."""
    return str(dtype)


def dtype_named(name: str) -> np.dtype[Any]:
    """The inverse of `dtype_name`."""
    if name == "bfloat16":
        import ml_dtypes

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(name)


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name == "bfloat16")


def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which to add values up: 16-bit partial sums would overflow or vanish."""
    if dtype.itemsize == 2 and is_float(dtype):
        return np.dtype(np.float32)
    return dtype if dtype.isnative else dtype.newbyteorder()


def is_tensor(value: object) -> bool:
    # Whoever holds a tensor has imported PyTorch already.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def view(value: Any) -> Array:
    """A NumPy array on the memory of a user's array or tensor."""
    if is_tensor(value):
        array = _view_tensor(value)
    elif isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
    elif hasattr(value, "__cuda_array_interface__"):
        raise HetpsError("this version takes no GPU arrays; copy the array to the host first")
    else:
        raise HetpsError(
            f"expected a NumPy array or a PyTorch tensor, not {type(value).__name__}; "
            "convert it with numpy.asarray"
        )
    if array.dtype.kind not in "biufc" and not is_float(array.dtype):
        raise HetpsError(f"dtype {array.dtype} is not numeric or boolean; convert it with astype")
    return array


def _view_tensor(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    try:
        if tensor.dtype == torch.bfloat16:
            bits: Array = tensor.detach().view(torch.int16).numpy()
            return bits.view(dtype_named("bfloat16"))
        return np.asarray(tensor.detach().numpy())
    except (TypeError, RuntimeError) as error:
        raise HetpsError(f"this version takes only dense tensors on the CPU: {error}") from None


def as_tensor(array: Array) -> Any:
    """A PyTorch tensor on the memory of `array`."""
    import torch

    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_bytes(array: Array) -> Array:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)


class Pool:
    """Lends flat buffers, so that a steady run touches no fresh pages.

    A buffer returns by itself once the last tape, send or view has let go of it, so it can
    never be reused too early.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Array]] = defaultdict(list)

    def lease(self, size: int, dtype: DTypeLike) -> Array:
        nbytes = size * np.dtype(dtype).itemsize
        free = self._free[nbytes]
        try:
            storage = free.pop()
        except IndexError:
            storage = _aligned(nbytes)
        # Behind a memoryview, NumPy makes later views refer to the lease, not to the storage.
        lease = np.frombuffer(storage.data, dtype)
        weakref.finalize(lease, free.append, storage).atexit = False
        return lease


def _aligned(nbytes: int) -> Array:
    padded = np.empty(nbytes + _CACHE_LINE, np.uint8)
    start = -padded.ctypes.data % _CACHE_LINE
    return padded[start : start + nbytes]
