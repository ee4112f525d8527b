"""Reads MNIST and Fashion-MNIST from their IDX files."""

import struct
from pathlib import Path

import numpy as np

from hetps._core.devices import Array
from hetps._core.errors import InputError
from hetps._core.text import reading, unpacked
from hetps._data import files
from hetps._data.labels import LabelEncoder
from hetps._data.samples import Samples, checked

DEBIAN_FOLDER = Path("/usr/share/datasets")

_SOURCES = {
    "fashion-mnist": "Install Debian's or Ubuntu's package dataset-fashion-mnist, or download the "
    "four .gz files from https://github.com/zalandoresearch/fashion-mnist",
    "mnist": "Download the four .gz files from https://github.com/cvdfoundation/mnist",
}
_STEMS = [f"{s}-{part}-ubyte" for s in ("train", "t10k") for part in ("images-idx3", "labels-idx1")]
_UNSIGNED_BYTES = b"\0\0\x08"


def find(name: str, path: str | None) -> Path:
    """The folder that holds all four files. Raises `InputError` with advice on getting them."""
    folder = Path(path) if path else DEBIAN_FOLDER / name
    for stem in (stem for stem in _STEMS if not _file(folder, stem)):
        raise InputError(
            f"{name} was not found: there is no {stem}[.gz] in {folder}. "
            f'{_SOURCES[name]} and set path = "their folder" under [data].'
        )
    return folder


def read(name: str, path: str | None) -> tuple[Samples, Samples]:
    """The training and test samples, as images with one channel."""
    folder = find(name, path)
    paths = [file for stem in _STEMS if (file := _file(folder, stem))]
    train, test = (
        checked(_read(x, dimensions=3)[:, None], _read(y, dimensions=1), str(x), LabelEncoder())
        for x, y in (paths[:2], paths[2:])
    )
    return train, test


def _file(folder: Path, stem: str) -> Path | None:
    # Some unzip tools restore the name inside the archive, which has a dot.
    return files.find(folder, stem) or files.find(folder, stem.replace("-idx", ".idx"))


def _read(path: Path, dimensions: int) -> Array:
    with reading(path, "Download it again."), unpacked(path) as file:
        if file.read(4) != _UNSIGNED_BYTES + bytes([dimensions]):
            raise ValueError("it does not start as such an IDX file does")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        return files.read_rest(file, shape, np.dtype(np.uint8)).reshape(shape)
