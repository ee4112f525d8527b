"""Opens the data that a job's [data] table names, and makes batches for the model from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hetps._core.devices import Array
from hetps._core.errors import InputError
from hetps._data import arrays, cifar, files, idx
from hetps._data.fingerprint import fingerprint
from hetps._data.images import ImageFolder
from hetps._data.labels import LabelEncoder
from hetps._data.map_style import MapStyleDataset
from hetps._data.samples import Batch, Source, in_memory
from hetps._data.structure import FLAT, Structure
from hetps._data.synthetic import Synthetic
from hetps._data.text import TextTask, has_text
from hetps._formats import references
from hetps._formats.job import DataConfig, Job

_AUGMENT_STREAM = 2


@dataclass(frozen=True)
class DataSplit:
    """The training or the test samples, with their conversion, augmentation and normalisation."""

    samples: Source
    settings: DataConfig
    dtype: str
    seed: int

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def structure(self) -> Structure:
        """How its batches nest. That is known once one has been made."""
        return (isinstance(self.samples, MapStyleDataset) and self.samples.structure) or FLAT

    @property
    def loaders(self) -> int:
        """The number of loader processes. The default is 1, or 0 if batches are only copied."""
        if self.settings.loaders is not None:
            return self.settings.loaders
        cheap = isinstance(self.samples, Synthetic) or in_memory(self.samples) is not None
        cheap |= bool(self.settings.text and not self.settings.collate)
        return int(not cheap or bool(self.settings.crop or self.settings.flip))

    def batch(self, rows: Array, minibatch: int = 0) -> Batch:
        """The samples in `rows`, ready for the model.

        `minibatch` seeds the augmentation. 0 is for evaluation, and neither shifts nor flips.
        """
        seed = (self.seed, _AUGMENT_STREAM, minibatch)
        inputs, targets = self.samples.fetch(rows, seed)
        # Among keywords, the images may be anywhere, and masks may be bytes too.
        are_images = [not self.structure.spec or each.ndim == 4 for each in inputs]
        arrays, first = [*inputs], are_images.index(True) if any(are_images) else 0
        if self.settings.crop or self.settings.flip:
            arrays[first] = self._augmented(arrays[first], rows, seed if minibatch else None)
        arrays = [*map(self._numbers, arrays, are_images)]
        arrays[first] = self._normalised(arrays[first])
        return Batch(tuple(arrays), self._numbers(targets, pixels=False))

    def _numbers(self, array: Array, pixels: bool = True) -> Array:
        if array.dtype == np.uint8 and pixels:
            return np.divide(array, 255, dtype=self.dtype, order="C")
        kinds = {"f": self.dtype, "b": "bool"}
        return array.astype(kinds.get(array.dtype.kind, "int64"), order="C", copy=False)

    def _normalised(self, x: Array) -> Array:
        for key, apply in (("mean", np.subtract), ("std", np.divide)):
            if (given := getattr(self.settings, key)) is not None:
                values = np.array(given, self.dtype).reshape(-1, *[1] * (x.ndim - 2))
                if x.ndim < 2 or len(values) not in (1, x.shape[1]):
                    raise InputError(
                        f"data.{key} has {len(values)} values for samples of shape {x.shape[1:]}; "
                        "give one, or one for each channel."
                    )
                x = apply(x, values, dtype=self.dtype)
        return x

    def _augmented(self, x: Array, rows: Array, seed: tuple[int, ...] | None) -> Array:
        if x.ndim != 4:
            raise InputError(
                f"data.crop and data.flip need images of channels x height x width, not samples "
                f"of shape {x.shape[1:]}; remove them."
            )
        margin = self.settings.crop
        if not isinstance(self.samples, ImageFolder):  # That has a margin of real pixels.
            x = np.pad(x, [(0, 0), (0, 0), (margin, margin), (margin, margin)])
        (height, width), views = (side - 2 * margin for side in x.shape[2:]), []
        for image, row in zip(x, rows.tolist(), strict=True):
            top, left, mirrored = margin, margin, 0
            if seed:  # Keyed by the sample, so it is the same whichever worker gets it.
                draws = [2 * margin + 1, 2 * margin + 1, 1 + self.settings.flip]
                top, left, mirrored = np.random.default_rng([*seed, row]).integers(draws).tolist()
            window = image[:, top : top + height, left : left + width]
            views.append(window[:, :, ::-1] if mirrored else window)
        return np.stack(views)


@dataclass(frozen=True)
class Dataset:
    """A job's training split, and its test split if it has one."""

    train: DataSplit
    test: DataSplit | None
    classes: Sequence[str] = ()
    """The names of the classes by number. Empty if the labels are numbers."""
    text: TextTask | None = None
    """What tokenizes it, if it is text."""

    @cached_property
    def fingerprint(self) -> dict[str, int]:
        """Checksums of the data, under keys such as "training inputs"."""
        splits = (("training", self.train), ("test", self.test))
        return {
            f"{name} {part}": checksum
            for name, split in splits
            for part, checksum in (fingerprint(split.samples) if split else {}).items()
        }


def load_dataset(job: Job) -> Dataset:
    encoder = LabelEncoder()
    if job.data.is_map_style:
        found, text = _map_style(job, encoder)
    else:
        found, text = sources(job.data, job.model.loss is None, encoder), None
    train, *tests = (DataSplit(each, job.data, job.model.wide, job.train.seed) for each in found)
    return Dataset(train, next(iter(tests), None), encoder.names, text)


def sources(
    data: DataConfig, classes: bool = True, encoder: LabelEncoder | None = None
) -> tuple[Source, ...]:
    """The source of the training arrays or images, and then that of any for testing.

    With `classes`, the targets in NumPy's files are labels, which `encoder` turns into numbers.
    """
    if data.name == "digits":
        return arrays.digits()
    if data.shape:
        return (Synthetic(data.shape, data.samples or 1, data.classes or 1),)
    if data.name in ("cifar-10", "cifar-100"):
        return cifar.read(data.name, data.path)
    if data.name:
        return idx.read(data.name, data.path)
    found: list[Source] = []
    encoder = encoder or LabelEncoder()
    for path in map(Path, filter(None, (data.train, data.test))):
        if not files.is_folder(path):
            found.append(arrays.npz(path, encoder if classes else None))
        elif files.find(path, "x.npy") or files.find(path, "y.npy"):
            found.append(arrays.mapped(path, encoder if classes else None))
        else:
            found.append(ImageFolder(path, data.image_size + 2 * data.crop, encoder))
    return tuple(found)


def _map_style(job: Job, encoder: LabelEncoder) -> tuple[tuple[Source, ...], TextTask | None]:
    data, text = job.data, None
    collate = references.load(data.collate, "data.collate") if data.collate else None
    if data.text:
        text, paths = TextTask(job, encoder), filter(None, (data.text, data.test))
        splits = [(text.read(Path(path)), path) for path in paths]
    else:
        made = references.load(data.dataset or "", "data.dataset")()
        splits = _named_splits(made)
    found = [MapStyleDataset(split, collate, source) for split, source in splits]
    if collate or not (text or (job.model.takes_text and has_text(found[0].item(0)))):
        return tuple(found), text
    text = text or TextTask(job, encoder)
    for split, source in splits:
        text.check(split, source)
    return tuple(MapStyleDataset(split, text, source) for split, source in splits), text


def _named_splits(made: Any) -> list[tuple[Any, str]]:
    """Of one dataset, a pair, or a dict such as `datasets.load_dataset` returns."""
    train, test = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if isinstance(made, dict) and "train" in made:
        train, test = made["train"], made.get("validation", made.get("test"))
    return [(train, "the training dataset"), *[(test, "the test dataset")] * (test is not None)]
