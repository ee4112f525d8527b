"""Loads the samples that a job names, and checks them."""

import zipfile
import zlib
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from hetps._data import idx
from hetps._devices import Array
from hetps._errors import InputError
from hetps._job.spec import Data


@dataclass(frozen=True)
class Samples:
    x: Array
    """As stored: images stay bytes until they are needed."""
    y: Array
    source: str

    def __len__(self) -> int:
        return len(self.y)

    def inputs(self, rows: Array | slice, dtype: DTypeLike) -> Array:
        x = self.x[rows]
        return np.divide(x, 255, dtype=dtype) if x.dtype == np.uint8 else x.astype(dtype, order="C")


@dataclass(frozen=True)
class Dataset:
    train: Samples
    test: Samples | None


def load(data: Data) -> Dataset:
    if data.name == "digits":
        return _digits()
    if data.name:
        folder = idx.find(data.name, data.path)
        train, test = (_checked(*idx.read_split(folder, split)) for split in ("train", "t10k"))
        return Dataset(train, test)
    assert data.train
    return Dataset(_npz(Path(data.train)), _npz(Path(data.test)) if data.test else None)


def _digits() -> Dataset:
    bundled = resources.files("hetps._data") / "digits.npz"
    with bundled.open("rb") as file, np.load(file) as arrays:
        x, y = arrays["pixels"] / 16, arrays["labels"]
    test = np.arange(len(y)) % 5 == 4
    return Dataset(_checked(x[~test], y[~test], "digits"), _checked(x[test], y[test], "digits"))


def _npz(path: Path) -> Samples:
    advice = "Write it with numpy.savez(file, x=samples, y=labels)."
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise InputError(f"{path} is not an .npz file, or is cut short. {advice}")
        with np.load(path, allow_pickle=False) as arrays:
            if not {"x", "y"} <= set(arrays.files):
                held = ", ".join(arrays.files) or "nothing"
                raise InputError(f"{path} must hold x and y, but holds {held}. {advice}")
            return _checked(np.asarray(arrays["x"]), np.asarray(arrays["y"]), str(path))
    except OSError as error:
        raise InputError(
            f"cannot read the data file {path}: {error.strerror or error}. "
            "Paths are relative to the job file."
        ) from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read the arrays in {path}: {error}. {advice}") from None


def _checked(x: Array, y: Array, source: str) -> Samples:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if x.dtype.kind not in "biuf" or x.ndim == 0:
        raise InputError(f"{source}: x must have a row of numbers per sample, not {x.dtype}.")
    whole = y.dtype.kind in "biu" or (
        y.dtype.kind == "f" and (np.abs(y) < np.float64(2**53)).all() and (y == y.round()).all()
    )
    if y.ndim != 1 or not whole:
        raise InputError(
            f"{source}: y must be one whole class number per sample, but is {y.dtype} "
            f"with shape {y.shape}."
        )
    if len(x) != len(y) or not len(y):
        raise InputError(
            f"{source} has {len(x):,} samples and {len(y):,} labels; it needs one label for each "
            "sample, and at least one sample."
        )
    if x.dtype.kind == "f" and not (finite := np.isfinite(x)).all():
        row = int(np.argmin(finite.reshape(len(x), -1).all(axis=1)))
        raise InputError(f"{source}: sample {row} holds NaN or infinity; mend or remove it.")
    return Samples(x if x.ndim > 1 else x[:, None], y.astype(np.int64), source)
