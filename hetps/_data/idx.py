"""MNIST and Fashion-MNIST, in their IDX files."""

import struct
from pathlib import Path

import numpy as np

from hetps._core.devices import Array
from hetps._core.errors import InputError
from hetps._core.text import reading, unpacked
from hetps._data import files

DEBIAN_FOLDER = Path("/usr/share/datasets")

_SOURCES = {
    "fashion-mnist": "Install Debian's or Ubuntu's package dataset-fashion-mnist, or download the "
    "four .gz files from https://github.com/zalandoresearch/fashion-mnist",
    "mnist": "Download the four .gz files from https://github.com/cvdfoundation/mnist",
}
_UNSIGNED_BYTES = b"\0\0\x08"


def find(name: str, path: str | None) -> Path:
    folder = Path(path) if path else DEBIAN_FOLDER / name
    for split in ("train", "t10k"):
        for stem in _stems(split):
            if not _file(folder, stem):
                raise InputError(
                    f"{name} was not found: there is no {stem}[.gz] in {folder}. "
                    f'{_SOURCES[name]} and set path = "their folder" under [data].'
                )
    return folder


def read_split(folder: Path, split: str) -> tuple[Array, Array, str]:
    """Images with one channel, their labels, and where they are from."""
    images, labels = (_file(folder, stem) for stem in _stems(split))
    assert images
    assert labels
    return _read(images, dimensions=3)[:, None], _read(labels, dimensions=1), str(images)


def _stems(split: str) -> tuple[str, str]:
    return f"{split}-images-idx3-ubyte", f"{split}-labels-idx1-ubyte"


def _file(folder: Path, stem: str) -> Path | None:
    # Some unzip tools restore the name inside the archive, which has a dot.
    return files.find(folder, stem) or files.find(folder, stem.replace("-idx", ".idx"))


def _read(path: Path, dimensions: int) -> Array:
    with reading(path, "Download it again."), unpacked(path) as file:
        if file.read(4) != _UNSIGNED_BYTES + bytes([dimensions]):
            raise ValueError("it does not start as such an IDX file does")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        return files.read_rest(file, shape, np.dtype(np.uint8)).reshape(shape)
