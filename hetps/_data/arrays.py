"""Reads samples from NumPy's files: an .npz into memory, or .npy files as memory maps."""

import gzip
import io
import zipfile
from importlib import resources
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, cast

import numpy as np

from hetps._core.devices import Array
from hetps._core.errors import InputError, listed
from hetps._core.text import reading, unpacked
from hetps._core.units import Bytes
from hetps._data import files
from hetps._data.labels import LabelEncoder
from hetps._data.samples import Samples, checked

_MAX_HEADER_BYTES = 4096
_MAX_GZIPPED_NPZ = 256 << 20


class _NpyHeader(NamedTuple):
    """What the header of an .npy file says of its array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"]


def digits() -> tuple[Samples, Samples]:
    """The bundled 8 x 8 digits. Every fifth sample is for testing."""
    bundled = resources.files("hetps._data") / "digits.npz"
    with bundled.open("rb") as file, np.load(file) as arrays:
        x, y = arrays["pixels"] / 16, arrays["labels"]
    test = np.arange(len(y)) % 5 == 4
    train, tested = (checked(x[rows], y[rows], "digits", LabelEncoder()) for rows in (~test, test))
    return train, tested


def npz(path: Path, classes: LabelEncoder | None) -> Samples:
    """The arrays `x` and `y` of an .npz file."""
    advice = "Write it with numpy.savez(file, x=samples, y=labels)."
    if path.name.lower().endswith((".npy", ".npy.gz")):
        advice = "For .npy files, name the folder that holds x.npy and y.npy."
    with reading(f"the arrays in {path}", advice), unpacked(path) as file:
        # An archive's index is at its end, which in a gzip file lies behind all the rest.
        if isinstance(file, gzip.GzipFile) and file.seek(_MAX_GZIPPED_NPZ + 1) > _MAX_GZIPPED_NPZ:
            raise InputError(f"{path} holds over {Bytes(_MAX_GZIPPED_NPZ)}; gunzip it first.")
        if not zipfile.is_zipfile(file):
            raise InputError(f"{path} is not an .npz file, or is cut short. {advice}")
        archive, arrays = zipfile.ZipFile(file), []
        for wanted in ("x.npy", "y.npy"):
            if (name := files.spelled(wanted, archive.namelist(), path)) is None:
                held = listed([each.removesuffix(".npy")[:40] for each in archive.namelist()])
                raise InputError(f"{path} must hold x and y, but holds {held or 'none'}. {advice}")
            with archive.open(name) as member:
                arrays.append(_read(cast(io.BufferedIOBase, member)))
    return checked(arrays[0], arrays[1], str(path), classes)


def mapped(folder: Path, classes: LabelEncoder | None) -> Samples:
    """The x.npy and y.npy in `folder`. They are memory-mapped, unless gzipped or class labels."""
    advice, arrays = "Write it with numpy.save.", []
    for name, stays_on_disk in (("x.npy", True), ("y.npy", not classes)):
        path = files.find(folder, name) or folder / name
        with reading(path, advice), unpacked(path) as file:
            mappable = stays_on_disk and isinstance(file, io.BufferedReader)
            arrays.append(_map(file) if mappable else _read(file))
    return checked(arrays[0], arrays[1], str(folder), classes)


def _read(file: io.BufferedIOBase) -> Array:
    """Reads an .npy file. Unlike `numpy.load`, it allocates only what the file really holds."""
    shape, dtype, order = _header(file)
    return files.read_rest(file, shape, dtype).reshape(shape, order=order)


def _map(file: io.BufferedIOBase) -> Array:
    shape, dtype, order = _header(file)
    start = file.tell()
    files.check_length(file.seek(0, io.SEEK_END) - start, shape, dtype)
    return np.memmap(cast(IO[bytes], file), dtype, "r", start, shape, order)


def _header(file: io.BufferedIOBase) -> _NpyHeader:
    """Reads the header, and leaves the file at the first element."""
    npy, start = np.lib.format, io.BytesIO(file.read(_MAX_HEADER_BYTES))
    old = npy.read_magic(start) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(start)
    if dtype.hasobject:
        raise ValueError(
            "an array holds Python objects, and hetps unpickles nothing; convert it with "
            "astype(str) or astype(float)"
        )
    file.seek(start.tell())
    return _NpyHeader(shape, dtype, "F" if fortran else "C")
