"""The interface of a source of samples, and the source that is a pair of arrays."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from hetps._core.devices import Array
from hetps._core.errors import InputError
from hetps._data.labels import LabelEncoder


class Batch(NamedTuple):
    """The model's inputs and the targets. Each array has one row per sample."""

    inputs: tuple[Array, ...]
    targets: Array


class Source(Protocol):
    """Samples as they are stored, which can be fetched by index."""

    @property
    def source(self) -> str:
        """Where the samples are from, for messages."""

    @property
    def y(self) -> Array | None:
        """Every sample's target, if they are known without reading the samples."""

    def __len__(self) -> int: ...

    def fetch(self, rows: Array, seed: tuple[int, ...]) -> Batch:
        """The samples in `rows`, unconverted: images stay bytes. `seed` seeds any random choice."""


@dataclass(frozen=True)
class Samples:
    """A source whose inputs `x` and targets `y` are arrays, in memory or memory-mapped."""

    x: Array
    y: Array
    source: str

    def __len__(self) -> int:
        return len(self.y)

    def fetch(self, rows: Array, seed: tuple[int, ...]) -> Batch:
        return Batch((np.asarray(self.x[rows]),), np.asarray(self.y[rows]))


def in_memory(source: Source) -> Array | None:
    """The array of all inputs, or None if reading it would go to a disk or run the user's code."""
    return source.x if isinstance(source, Samples) and not isinstance(source.x, np.memmap) else None


def checked(x: Array, y: Array, source: str, classes: LabelEncoder | None) -> Samples:
    """Validates arrays as samples. With `classes`, the labels become class numbers.

    A memory-mapped `x` is not searched for NaN, since that would read all of it.
    """
    if x.dtype.kind not in "biuf" or x.ndim == 0 or 0 in x.shape[1:]:
        raise InputError(
            f"{source}: x must have a row of numbers per sample, but is {x.dtype} with shape "
            f"{x.shape}."
        )
    if y.dtype.kind not in "biuf" + "SU" * bool(classes) or y.ndim == 0 or 0 in y.shape[1:]:
        raise InputError(
            f"{source}: y must have numbers for each sample, but is {y.dtype} with shape {y.shape}."
        )
    if len(x) != len(y) or not len(y):
        raise InputError(
            f"{source} has {len(x):,} samples and {len(y):,} labels; it needs one label for each "
            "sample, and at least one sample."
        )
    y = classes.numbers(np.asarray(y), source) if classes else y
    samples = Samples(x if x.ndim > 1 else x[:, None], y, source)
    floats = in_memory(samples) is not None and x.dtype.kind == "f"
    if floats and not (finite := np.isfinite(x)).all():
        row = int(np.argmin(finite.reshape(len(x), -1).all(axis=1)))
        raise InputError(f"{source}: sample {row} holds NaN or infinity; mend or remove it.")
    return samples
