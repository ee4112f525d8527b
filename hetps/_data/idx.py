"""MNIST and Fashion-MNIST, in their IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from hetps._devices import Array
from hetps._errors import InputError

DEBIAN_FOLDER = Path("/usr/share/datasets")

_SOURCES = {
    "fashion-mnist": "Install Debian's or Ubuntu's package dataset-fashion-mnist, or download the "
    "four .gz files from https://github.com/zalandoresearch/fashion-mnist",
    "mnist": "Download the four .gz files from https://github.com/cvdfoundation/mnist",
}
_UNSIGNED_BYTES = b"\0\0\x08"
_READ_BYTES = 1 << 24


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
    names = (stem, f"{stem}.gz", stem.replace("-idx", ".idx"))
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _read(path: Path, dimensions: int) -> Array:
    try:
        with path.open("rb") as raw:
            # By content, not by name: browsers unpack a download and keep its name.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            if file.read(4) != _UNSIGNED_BYTES + bytes([dimensions]):
                raise ValueError("it does not start as such an IDX file does")
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            size, body = math.prod(shape), bytearray()
            # In parts, so that memory follows what the file holds and not what it claims.
            while len(body) <= size and (part := file.read(_READ_BYTES)):
                body += part
        if len(body) != size:
            raise ValueError(f"its length does not fit the shape {shape} in its header")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}. Download it again.") from None
    return np.frombuffer(body, np.uint8).reshape(shape)
