"""Helpers for NumPy's dtypes that also know bfloat16, which comes from ml_dtypes."""

import functools
from typing import Any

import numpy as np


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """`str(dtype)`, cached because NumPy takes microseconds over it."""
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
