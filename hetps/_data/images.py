"""Reads a folder that has one folder of images for each class, as ImageNet does."""

import os
import warnings
from pathlib import Path
from typing import IO, cast

import numpy as np

from hetps._core.devices import Array
from hetps._core.errors import InputError
from hetps._core.text import reading, unpacked
from hetps._data import files
from hetps._data.labels import LabelEncoder
from hetps._data.samples import Batch

# Also those that Pillow may lack a decoder for: to skip them would lose samples silently.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic"),
)
_SPLITS = {"train", "test", "val", "valid", "validation"}


class ImageFolder:
    """A source that decodes images on demand, like torchvision's class of this name."""

    def __init__(self, folder: Path, side: int, classes: LabelEncoder) -> None:
        """Each image is scaled and cropped to an RGB square of `side` pixels."""
        self.source, self._side = str(folder), side
        found = {name: _images(folder / name) for name in files.names(folder) if _shown(name)}
        found = {name: paths for name, paths in found.items() if paths}
        if not found:
            raise InputError(
                f"{folder} holds neither x.npy and y.npy, nor a folder of images for each class."
            )
        if _SPLITS.issuperset(map(str.lower, found)):
            raise InputError(
                f"{folder} holds {' and '.join(found)}, which are splits and not classes; name "
                "those folders in data.train and data.test."
            )
        # Not a list: counting references to a million strings would copy them into every loader.
        self.paths = np.array([os.fsencode(path) for paths in found.values() for path in paths])
        numbers = classes.of_folders(list(found), self.source)
        self.y = np.repeat(numbers, [len(paths) for paths in found.values()])

    def __len__(self) -> int:
        return len(self.y)

    def fetch(self, rows: Array, seed: tuple[int, ...]) -> Batch:
        images = [self._read(os.fsdecode(path)) for path in self.paths[rows]]
        return Batch((np.stack(images).transpose(0, 3, 1, 2),), self.y[rows])

    def _read(self, path: str) -> Array:
        from PIL import Image, ImageOps, UnidentifiedImageError

        # Pillow goes by content, and would hand PostScript to another program.
        decoders = Image.registered_extensions()
        formats = list(dict.fromkeys(decoders[each] for each in _SUFFIXES if each in decoders))
        square = (self._side, self._side)
        with (
            reading(f"the image {path}", "Remove it, or save it again as PNG or JPEG."),
            warnings.catch_warnings(action="ignore"),  # Of odd metadata, again in every epoch.
            unpacked(Path(path)) as file,
        ):
            try:
                stored = Image.open(cast(IO[bytes], file), formats=formats)
            except UnidentifiedImageError:
                raise ValueError("it is in no known format") from None
            stored.draft("RGB", square)  # Decodes a large JPEG at less.
            if stored.mode == "F" or (stored.mode, stored.format) == ("I", "TIFF"):
                raise ValueError("its pixels have 32 bits, and so no known range")
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            fitted = ImageOps.fit(image.convert("RGB"), square, Image.Resampling.BILINEAR)
        return np.asarray(fitted)


def _shown(name: str) -> bool:
    """False for what archivers and file managers leave, such as .DS_Store and __MACOSX."""
    return not name.startswith((".", "__MACOSX", "@eaDir", "$RECYCLE.BIN"))


def _images(folder: Path) -> list[str]:
    """The sorted paths of all images below `folder`, following symbolic links."""
    paths, pending = [], [(str(folder), [folder.parent.resolve(), Path(os.path.realpath(folder))])]
    while pending:
        parent, trail = pending.pop()  # The trail has the real path of each folder on the way.
        if any(earlier.is_relative_to(trail[-1]) for earlier in trail[:-1]):
            raise InputError(
                f"{parent} links back to {trail[-1]}, so the folder has no end; remove the link."
            )
        try:
            for entry in (entry for entry in os.scandir(parent) if _shown(entry.name)):
                if entry.is_dir():
                    pending.append((entry.path, [*trail, Path(entry.path).resolve()]))
                elif entry.name.lower().removesuffix(".gz").endswith(_SUFFIXES):
                    paths.append(entry.path)
                elif entry.is_symlink():
                    entry.stat()  # A link to nothing may stand for a disk that is not mounted.
        except OSError as error:
            _refuse(error)
    return sorted(paths)


def _refuse(error: OSError) -> None:
    """Reports a folder that cannot be listed, which would otherwise pass for an empty one."""
    if not isinstance(error, NotADirectoryError) and Path(error.filename).name != "lost+found":
        raise InputError(f"cannot list {error.filename}: {error.strerror}. Mend or remove it.")
