"""Brings any array or tensor into the flat, contiguous form that algorithms work on, and back."""

from typing import Any

import numpy as np

from hetps._devices import Array, as_tensor, is_tensor, view
from hetps._errors import HetpsError


def view_out(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A view of the user's `out`, which must be able to take the result."""
    target = view(out)
    if (target.shape, target.dtype) != (shape, dtype):
        raise HetpsError(
            f"out is {target.dtype} with shape {target.shape}, but the result is {dtype} with "
            f"shape {shape}; pass an out like the result, or none"
        )
    repeats = any(n > 1 and not step for n, step in zip(shape, target.strides, strict=True))
    if not target.flags.writeable or isinstance(out, np.generic) or (repeats and target.size):
        raise HetpsError("out is read-only or broadcast; pass an array that can be written to")
    return target


class Operands:
    """`x` and `out` as flat arrays of `dtype`, copied only where their form requires it."""

    def __init__(self, source: Array, target: Array, dtype: np.dtype[Any]) -> None:
        self._target = target
        self._direct = _is_plain(target, dtype)
        if self._direct and _is_plain(source, dtype):
            self.x, self.out = source.reshape(-1), target.reshape(-1)
            if np.may_share_memory(source, target):
                same = source is target or source.ctypes.data == target.ctypes.data
                self.x = self.out if same else self.x.copy()
        else:
            self.x = source.astype(dtype, order="C").reshape(-1)
            self.out = target.reshape(-1) if self._direct else self.x

    def write_back(self) -> None:
        if not self._direct:
            np.copyto(self._target, self.out.reshape(self._target.shape), casting="unsafe")


def _is_plain(array: Array, dtype: np.dtype[Any]) -> bool:
    flags = array.flags
    return array.dtype == dtype and flags.c_contiguous and flags.aligned


def like(original: object, result: Array) -> Any:
    """`result` as the kind of array that the user passed."""
    if is_tensor(original):
        return as_tensor(result)
    return result[()] if isinstance(original, np.generic) else result
