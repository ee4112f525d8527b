"""A folder with one folder of images for each class, as ImageNet has."""

import os
from pathlib import Path

import numpy as np

from hetps._data.samples import Batch
from hetps._devices import Array
from hetps._errors import InputError

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")


class ImageFolder:
    def __init__(self, folder: Path, side: int, classes: list[str] | None = None) -> None:
        """Images come as RGB squares of `side`. A test folder takes the training one's classes."""
        self.source, self._side = str(folder), side
        found = {path.name: _images(path) for path in sorted(folder.iterdir()) if _shown(path.name)}
        found = {name: paths for name, paths in found.items() if paths}
        self.classes = classes or list(found)
        if not found:
            raise InputError(
                f"{folder} holds neither x.npy and y.npy, nor a folder of images for each class."
            )
        for name in found.keys() - set(self.classes):
            raise InputError(
                f"{folder / name} is no class of the training data; rename or move it."
            )
        # Not a list: counting references to a million strings would copy them into every loader.
        self._paths = np.array([os.fsencode(path) for paths in found.values() for path in paths])
        numbers = [self.classes.index(name) for name in found]
        self.y = np.repeat(numbers, [len(paths) for paths in found.values()])

    def __len__(self) -> int:
        return len(self.y)

    def fetch(self, rows: Array, seed: tuple[int, ...]) -> Batch:
        images = [self._read(os.fsdecode(path)) for path in self._paths[rows]]
        return Batch((np.stack(images).transpose(0, 3, 1, 2),), self.y[rows])

    def _read(self, path: str) -> Array:
        from PIL import Image, ImageOps

        try:
            with Image.open(path) as stored:
                stored.draft("RGB", (self._side, self._side))  # Decodes a large JPEG at less.
                image = ImageOps.exif_transpose(stored)
                if image.mode.startswith("I;16"):
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                square = (self._side, self._side)
                fitted = ImageOps.fit(image.convert("RGB"), square, Image.Resampling.BILINEAR)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"cannot read the image {path}: {error}. Remove it.") from None
        return np.asarray(fitted)


def _shown(name: str) -> bool:
    """Archives and file managers leave such things as .DS_Store, ._photo.jpg and __MACOSX."""
    return not name.startswith((".", "__MACOSX"))


def _images(folder: Path) -> list[str]:
    paths = []
    for parent, folders, files in os.walk(folder):
        folders[:] = filter(_shown, folders)
        paths += [f"{parent}/{n}" for n in files if _shown(n) and n.lower().endswith(_SUFFIXES)]
    return sorted(paths)
