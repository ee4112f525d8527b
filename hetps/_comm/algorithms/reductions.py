"""The reduction ops, and which dtypes each accepts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetps._comm.algorithms import kernels
from hetps._core.devices import Array, accumulator, device_of, is_float, on_gpu
from hetps._core.errors import HetpsError, suggest

_BITWISE = {"bor": np.bitwise_or, "band": np.bitwise_and, "bxor": np.bitwise_xor}
_LOGICAL = {"lor": np.logical_or, "land": np.logical_and, "lxor": np.logical_xor}
_ORDERED = {"min": np.minimum, "max": np.maximum}
_ARITHMETIC = {"sum": np.add, "prod": np.multiply, "mean": np.add}
OPS: dict[str, np.ufunc] = {**_ARITHMETIC, **_ORDERED, **_LOGICAL, **_BITWISE}


@dataclass(frozen=True)
class Reduction:
    """An op for arrays of one dtype, on the host or on a GPU. Make one with `reduction`."""

    op: str
    ufunc: np.ufunc
    dtype: np.dtype[Any]
    """What the values are converted to while they are combined."""

    @property
    def orders_floats(self) -> bool:
        """Whether it is a minimum or maximum of floats, from which MPI and NCCL may drop a NaN."""
        return self.op in _ORDERED and self.dtype.kind == "f"

    def widen(self, values: Array) -> Array:
        """Converts values to the dtype in which they are combined."""
        if values.dtype == self.dtype or not on_gpu(values):
            return values.astype(self.dtype, copy=False)
        kernels.convert(values, wide := device_of(values).empty(values.size, self.dtype))
        return wide

    def combine(self, a: Array, b: Array, out: Array) -> Array:
        if on_gpu(out):
            kernels.combine(self.ufunc, a, b, out)
        else:
            self.ufunc(a, b, out=out)
        return out

    def finish(self, total: Array, ranks: int, out: Array) -> None:
        """Writes the result to `out`, which may be `total`, from everyone's combined values."""
        divisor = ranks if self.op == "mean" else 1
        if total is out and divisor == 1:
            return
        if on_gpu(out):
            kernels.convert(total, out, divisor)
        elif divisor == 1:
            np.copyto(out, total, casting="unsafe")
        else:
            np.divide(total, divisor, out=out, casting="unsafe")

    def fold(self, values: Sequence[Array], out: Array) -> None:
        """Combines one host value per rank in rank order, so that every rank gets the same bits."""
        if out.dtype != self.dtype:
            values = [value.astype(self.dtype) for value in values]
        total, *others = values
        # With more than two, a later value may be `out` itself.
        into = out if len(values) == 2 and out.dtype == self.dtype else None
        for value in others:
            total = into = self.ufunc(total, value, out=into)
        self.finish(total, len(values), out)


def reduction(op: str, dtype: np.dtype[Any]) -> Reduction:
    if not isinstance(op, str) or op not in OPS:
        raise HetpsError(f"there is no op {op!r}. {suggest(op, OPS)}")
    if op == "mean" and not (is_float(dtype) or dtype.kind == "c"):
        raise HetpsError(
            f"the mean of {dtype} values would be truncated; convert them to floats, or use 'sum'"
        )
    if op in _BITWISE and dtype.kind not in "biu":
        raise HetpsError(f"{op!r} works on the bits of integers and booleans, not on {dtype}")
    if op in _ORDERED and dtype.kind == "c":
        raise HetpsError(f"complex numbers have no {op}; reduce their real or absolute values")
    return Reduction(op, OPS[op], np.dtype(bool) if op in _LOGICAL else accumulator(dtype))
