"""Checksums of a run's data, by which a resume notices that the data has changed."""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from hetps._core.devices import Array
from hetps._data.images import ImageFolder
from hetps._data.map_style import MapStyleDataset
from hetps._data.samples import Samples, Source

# Of larger data, this much is read, evenly spread. A job that is being pre-empted cannot wait.
_MOST_BYTES, _MOST_FILES, _MOST_ITEMS = 1 << 30, 1024, 128
_STRIDE_BYTES = 1 << 24


def fingerprint(source: Source) -> dict[str, int]:
    """Checksums of the inputs and the targets. One that varies between reads is left out."""
    if isinstance(source, Samples):
        return {"inputs": _of_array(source.x), "targets": _of_array(source.y)}
    if isinstance(source, ImageFolder):
        paths = source.paths[_spread(len(source), _MOST_FILES)]
        images = _checksum(Path(os.fsdecode(path)).read_bytes() for path in paths)
        return {"inputs": images, "targets": _of_array(source.y)}
    if isinstance(source, MapStyleDataset):
        first, again = _of_items(source), _of_items(source)
        return dict(first.items() & again.items())
    return {}


def _of_array(array: Array) -> int:
    row_bytes = max(1, array[:1].nbytes)
    rows = _spread(len(array), max(1, _MOST_BYTES // row_bytes))
    parts = np.array_split(rows, 1 + len(rows) * row_bytes // _STRIDE_BYTES)
    return _checksum(array[part].tobytes() for part in parts)


def _of_items(source: Source) -> dict[str, int]:
    inputs = targets = 0
    for rows in _spread(len(source), _MOST_ITEMS)[:, None]:
        batch = source.fetch(rows, (0,))
        inputs = _checksum((each.tobytes() for each in batch.inputs), inputs)
        targets = _checksum([batch.targets.tobytes()], targets)
    return {"inputs": inputs, "targets": targets}


def _spread(length: int, most: int) -> Array:
    return np.arange(min(length, most)) * length // min(length, most)


def _checksum(parts: Iterable[bytes], checksum: int = 0) -> int:
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum
