"""CIFAR-10 and CIFAR-100, in their binary files: a record is labels and 3 x 32 x 32 bytes."""

from pathlib import Path

import numpy as np

from hetps._data.samples import Samples, checked
from hetps._errors import InputError

_IMAGE = (3, 32, 32)
# The folder in the archive, the training files, the test file, and the labels in a record.
_LAYOUTS = {
    "cifar-10": ("cifar-10-batches-bin", [f"data_batch_{n}" for n in range(1, 6)], "test_batch", 1),
    "cifar-100": ("cifar-100-binary", ["train"], "test", 2),
}


def read(name: str, path: str | None) -> tuple[Samples, Samples]:
    inner, train, test, labels = _LAYOUTS[name]
    advice = (
        f"Download the binary version, {name}-binary.tar.gz, from "
        'https://www.cs.toronto.edu/~kriz/cifar.html, unpack it, and set path = "its folder" '
        "under [data]."
    )
    if path is None:
        raise InputError(f"{name} needs data.path. {advice}")
    folder = Path(path, inner) if Path(path, inner).is_dir() else Path(path)
    record = np.dtype([("labels", np.uint8, (labels,)), ("image", np.uint8, _IMAGE)])

    def split(stems: list[str]) -> Samples:
        files = [folder / f"{stem}.bin" for stem in stems]
        for file in files:
            if not file.is_file():
                raise InputError(f"{name} was not found: there is no {file}. {advice}")
            if not (size := file.stat().st_size) or size % record.itemsize:
                raise InputError(f"{file} is not whole records of {name}. {advice}")
        records = np.concatenate([np.fromfile(file, record) for file in files])
        return checked(records["image"], records["labels"][:, -1], str(folder))

    return split(train), split([test])
