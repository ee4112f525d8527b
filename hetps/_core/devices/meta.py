"""Arrays with a shape and a dtype but no values, for simulations that only measure time."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike


class MetaArray(NDArrayOperatorsMixin):
    """Stands in for an array, as a tensor on PyTorch's "meta" device does.

    It supports only what the runtime does to weights and messages. As a number it is zero.
    """

    __slots__ = ("dtype", "nbytes", "shape", "size")

    def __init__(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape, self.dtype = shape if isinstance(shape, tuple) else (shape,), np.dtype(dtype)
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["MetaArray"]:
        return (MetaArray(self.shape[1:], self.dtype) for _ in range(len(self)))

    def __getitem__(self, rows: slice) -> "MetaArray":
        return MetaArray((len(range(self.shape[0])[rows]), *self.shape[1:]), self.dtype)

    def __setitem__(self, rows: object, values: object) -> None:
        pass

    def __float__(self) -> float:
        return 0.0

    def reshape(self, shape: tuple[int, ...]) -> "MetaArray":
        return self if shape == self.shape else MetaArray(shape, self.dtype)

    def _same(self, *arguments: object, **options: object) -> Self:
        return self

    astype = copy = fill = _same

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return options.get("out", (self,))[0]

    def __array_function__(
        self, function: Callable[..., Any], types: object, arguments: Any, options: Any
    ) -> Any:
        if function is np.zeros_like:
            return MetaArray(options.get("shape", self.shape), self.dtype)
        if function is np.concatenate:
            return MetaArray(sum(map(len, arguments[0])), self.dtype)
        if function is np.may_share_memory:
            return arguments[0] is arguments[1]
        return None if function is np.copyto else NotImplemented
