"""Finds data files under their usual names, and reads no more than a file really holds."""

import math
import stat
from collections.abc import Collection
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np

from hetps._core.devices import Array
from hetps._core.errors import InputError
from hetps._core.processes import host_memory
from hetps._core.text import read_up_to, reading, spelling
from hetps._core.units import Bytes


def is_folder(path: Path) -> bool:
    with reading(f"the data file {path}", "Paths are relative to the job file."):
        return stat.S_ISDIR(path.stat().st_mode)


def names(folder: Path) -> list[str]:
    """The sorted names in a folder. Empty if there is no such folder."""
    with reading(f"the folder {folder}", "Name another."):
        return sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []


def find(folder: Path, name: str) -> Path | None:
    """The file `name` in `folder`, in any letter case and with or without .gz."""
    held = names(folder)
    found = filter(None, (spelled(each, held, folder) for each in (name, f"{name}.gz")))
    return next((folder / each for each in found if (folder / each).is_file()), None)


def spelled(name: str, held: Collection[str], where: Path) -> str | None:
    """The one of `held` that equals `name` but for letter case, if there is one."""
    try:
        return found if (found := spelling(name, held)) in held else None
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def read_rest(file: BufferedIOBase, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Reads the elements that a header announced, flat. Raises ValueError if they differ."""
    nbytes, memory = _nbytes(shape, dtype), host_memory()
    if nbytes > memory:
        raise ValueError(
            f"the shape {shape} in its header takes more than this host's {Bytes(memory)}; data "
            "that large must be an unpacked x.npy"
        )
    body = read_up_to(file, nbytes + 1)
    check_length(len(body), shape, dtype)
    return np.frombuffer(body, dtype)


def check_length(length: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if length != _nbytes(shape, dtype):
        raise ValueError(f"its length does not fit the shape {shape} in its header")


def _nbytes(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    if min(shape, default=0) < 0:
        raise ValueError(f"its header has the shape {shape}")
    return math.prod(shape) * dtype.itemsize
