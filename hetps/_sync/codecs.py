"""The codecs of `sync.compress`. Each turns one parameter's values into fewer bytes, and back."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from hetps._core.devices import Array, device_of, dtype_named
from hetps._core.errors import InputError
from hetps._formats import references

COMPRESS = "sync.compress"
_GROUP = 128  # The elements that share a scale in 8 bits.


class Codec(Protocol):
    """A sender has one for each parameter, which may keep state. `decode` must need none."""

    def encode(self, values: Array, /) -> Sequence[Array]: ...

    def decode(self, *arrays: Array) -> Array: ...


Factory = Callable[[str, tuple[int, ...]], Codec]
"""Makes the codec of the parameter with this name and shape."""


class Bfloat16:
    """Rounds to the nearest bfloat16."""

    bytes_per_element = 2.0

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        pass

    def encode(self, values: Array) -> Sequence[Array]:
        return [values.astype(dtype_named("bfloat16"))]

    def decode(self, *arrays: Array) -> Array:
        return arrays[0].astype(np.float32)


class Int8:
    """Rounds each group of elements to 255 even levels, from minus to plus its largest size."""

    bytes_per_element = 1 + 4 / _GROUP

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self._size = math.prod(shape)
        self._groups = -(-self._size // _GROUP)

    def encode(self, values: Array) -> Sequence[Array]:
        groups = self._grouped(values)
        scales = np.abs(groups).max(axis=1, keepdims=True) / np.float32(127)
        with np.errstate(invalid="ignore"):  # A NaN goes on in its group's scale.
            groups /= np.maximum(scales, np.finfo(np.float32).tiny)
            return np.rint(groups, out=groups).astype(np.int8).ravel()[: self._size], scales

    def decode(self, *arrays: Array) -> Array:
        groups = self._grouped(arrays[0])
        groups *= arrays[1]
        return groups.ravel()[: self._size]

    def _grouped(self, values: Array) -> Array:
        padded = device_of(values).empty(self._groups * _GROUP, np.float32)
        padded[: self._size], padded[self._size :] = values.ravel(), 0
        return padded.reshape(self._groups, _GROUP)


BUILT_IN: dict[str, type[Bfloat16 | Int8]] = {"bfloat16": Bfloat16, "int8": Int8}


def is_users(compress: str) -> bool:
    """The user's codec is for pushes alone: weights cannot do with, say, their largest elements."""
    return ":" in compress


def factory(compress: str) -> Factory:
    if not is_users(compress):
        return BUILT_IN[compress]
    function = references.load(compress, COMPRESS)

    def checked(name: str, shape: tuple[int, ...]) -> Codec:
        codec: Codec = function(name, shape)
        if not all(callable(getattr(codec, each, None)) for each in ("encode", "decode")):
            raise InputError(
                f"{COMPRESS} must return an object with encode(values) and decode(*arrays), not "
                f"{type(codec).__name__}."
            )
        return codec

    return checked


def ratio(compress: str, itemsize: int) -> float:
    """The share of its bytes that a buffer keeps, for estimates. A user's codec counts as none."""
    return BUILT_IN[compress].bytes_per_element / itemsize if compress in BUILT_IN else 1.0
