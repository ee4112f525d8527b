"""Files of named arrays, in the safetensors format.

The format has no complex128. Such an array is stored as float64 pairs along a further axis, as
`torch.view_as_real` gives it, and the file's metadata names it.
"""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import safetensors.numpy

from hetps._core import durable
from hetps._core.devices import Array

_PAIRED = "complex128 "
_MOST_MAPPED = 64 << 20


class TensorFile(Mapping[str, Array]):
    """A safetensors file as a mapping, which reads each array only when it is asked for."""

    def __init__(self, path: Path | str) -> None:
        self._path = path
        self._open()
        self._names, self._notes = dict.fromkeys(self._file.keys()), self._file.metadata() or {}

    def _open(self) -> None:
        self._file, self._read = cast(Any, safetensors.safe_open(self._path, "numpy")), 0

    def __getitem__(self, name: str) -> Array:
        if self._read > _MOST_MAPPED:  # What was read stays resident while the file is open.
            self._open()
        array: Array = self._file.get_tensor(name)
        self._read += array.nbytes
        return array.view(np.complex128)[..., 0] if _PAIRED + name in self._notes else array

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def shape(self, name: str) -> tuple[int, ...]:
        shape = tuple(self._file.get_slice(name).get_shape())
        return shape[:-1] if _PAIRED + name in self._notes else shape

    def dtype(self, name: str) -> str:
        """The dtype as safetensors names it, such as "F32"."""
        return "C128" if _PAIRED + name in self._notes else self._file.get_slice(name).get_dtype()


def save_tensors(path: Path, arrays: Mapping[str, Array]) -> str:
    """Writes a file, and returns its SHA-256. The caller syncs it to the disk."""
    pairs = {
        name: np.stack([values.real, values.imag], axis=-1)
        for name, values in arrays.items()
        if values.dtype == np.complex128
    }
    notes = {_PAIRED + name: "real and imaginary parts" for name in pairs}
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file({**arrays, **pairs}, path, notes or None)
    except safetensors.SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        number = int(code[1]) if code else errno.EIO
        raise OSError(number, os.strerror(number), str(path)) from None
    path.chmod(mode)  # The library makes it the owner's alone.
    return durable.sha256(path)
