"""Reads the binary files of CIFAR-10 and CIFAR-100. A record is labels and 3 x 32 x 32 bytes."""

from pathlib import Path

import numpy as np

from hetps._core.errors import InputError
from hetps._core.text import read_bytes
from hetps._data import files
from hetps._data.labels import LabelEncoder
from hetps._data.samples import Samples, checked

_IMAGE = (3, 32, 32)
_MAX_BYTES = 512 << 20  # The largest real file has 147 MiB.
# The folder in the archive, the training files, the test file, and the labels in a record.
_LAYOUTS = {
    "cifar-10": ("cifar-10-batches-bin", [f"data_batch_{n}" for n in range(1, 6)], "test_batch", 1),
    "cifar-100": ("cifar-100-binary", ["train"], "test", 2),
}


def read(name: str, path: str | None) -> tuple[Samples, Samples]:
    """The training and test samples."""
    inner, train, test, labels = _LAYOUTS[name]
    advice = (
        f"Download the binary version, {name}-binary.tar.gz, from "
        'https://www.cs.toronto.edu/~kriz/cifar.html, unpack it, and set path = "its folder" '
        "under [data]."
    )
    if path is None:
        raise InputError(f"{name} needs data.path. {advice}")
    folder = Path(path, inner) if inner in files.names(Path(path)) else Path(path)
    record = np.dtype([("labels", np.uint8, (labels,)), ("image", np.uint8, _IMAGE)])

    def part(stem: str) -> bytearray:
        if not (file := files.find(folder, f"{stem}.bin")):
            raise InputError(f"{name} was not found: there is no {folder / stem}.bin. {advice}")
        if not (raw := read_bytes(file, _MAX_BYTES, advice)) or len(raw) % record.itemsize:
            raise InputError(f"{file} is not whole records of {name}. {advice}")
        return raw

    def split(stems: list[str]) -> Samples:
        records = np.frombuffer(bytearray().join(map(part, stems)), record)
        return checked(records["image"], records["labels"][:, -1], str(folder), LabelEncoder())

    return split(train), split([test])
