"""Samples in NumPy's files: an .npz in memory, or .npy files that stay on disk."""

import zipfile
import zlib
from importlib import resources
from pathlib import Path

import numpy as np

from hetps._data.samples import Samples, checked
from hetps._errors import InputError


def digits() -> tuple[Samples, Samples]:
    bundled = resources.files("hetps._data") / "digits.npz"
    with bundled.open("rb") as file, np.load(file) as arrays:
        x, y = arrays["pixels"] / 16, arrays["labels"]
    test = np.arange(len(y)) % 5 == 4
    return checked(x[~test], y[~test], "digits"), checked(x[test], y[test], "digits")


def npz(path: Path, classes: bool) -> Samples:
    advice = "Write it with numpy.savez(file, x=samples, y=labels)."
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                if path.suffix == ".npy":
                    advice = "For .npy files, name the folder that holds x.npy and y.npy."
                raise InputError(f"{path} is not an .npz file, or is cut short. {advice}")
        with np.load(path, allow_pickle=False) as arrays:
            if not {"x", "y"} <= set(arrays.files):
                held = ", ".join(arrays.files) or "nothing"
                raise InputError(f"{path} must hold x and y, but holds {held}. {advice}")
            return checked(np.asarray(arrays["x"]), np.asarray(arrays["y"]), str(path), classes)
    except OSError as error:
        raise InputError(
            f"cannot read the data file {path}: {error.strerror or error}. "
            "Paths are relative to the job file."
        ) from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read the arrays in {path}: {error}. {advice}") from None


def mapped(folder: Path, classes: bool) -> Samples:
    arrays = []
    for path in (folder / "x.npy", folder / "y.npy"):
        try:
            arrays.append(np.lib.format.open_memmap(path, mode="r"))
        except (OSError, ValueError, EOFError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"cannot read {path}: {reason}. Write it with numpy.save.") from None
    return checked(arrays[0], arrays[1], str(folder), classes)
