"""Reads the user's own map-style dataset, in which `dataset[i]` is an input and a target."""

import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from hetps._core.devices import Array, is_tensor, view
from hetps._core.errors import HetpsError, InputError
from hetps._core.seeding import seed_everything
from hetps._data.samples import Batch


class MapStyleDataset:
    """A source around any object with `__len__` and `__getitem__`.

    The global random generators are seeded for each sample, so its augmentation is the same
    whichever process fetches it.
    """

    y = None

    def __init__(self, dataset: Any, collate: Callable[..., Any] | None, source: str) -> None:
        if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
            raise InputError(
                f"{source} is a {type(dataset).__name__}; it needs __len__ and __getitem__."
            )
        if not len(dataset):
            raise InputError(f"{source} is empty; it needs at least one sample.")
        self._dataset, self._collate, self.source = dataset, collate, source

    def __len__(self) -> int:
        return len(self._dataset)

    def fetch(self, rows: Array, seed: tuple[int, ...]) -> Batch:
        items = []
        for row in rows.tolist():
            seed_everything(hash((*seed, row)))  # So that its augmentations repeat.
            items.append(_call(self._dataset.__getitem__, row, f"sample {row} of {self.source}"))
        if self._collate:
            inputs, targets = self._pair(_call(self._collate, items, "data.collate"))
        else:
            inputs, targets = self._stack(items)
        arrays = tuple(map(_array, inputs if isinstance(inputs, tuple) else (inputs,)))
        batch = Batch(arrays, _array(targets))
        if any(array.shape[:1] != rows.shape for array in (*batch.inputs, batch.targets)):
            raise InputError("data.collate must return tensors with one row for each sample.")
        return batch

    def _pair(self, item: Any) -> tuple[Any, Any]:
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(
                f"{self.source} gave a {type(item).__name__}; it must give (input, target), where "
                "the input may be a tuple. For anything else, name a function in data.collate."
            )
        return item[0], item[1]

    def _stack(self, items: list[Any]) -> tuple[Any, Any]:
        inputs, targets = zip(*map(self._pair, items), strict=True)
        columns = zip(*inputs, strict=True) if isinstance(inputs[0], tuple) else [inputs]
        try:
            *stacked, last = (np.stack([*map(_array, column)]) for column in (*columns, targets))
        except ValueError:
            raise InputError(
                f"the samples of {self.source} differ in shape; name a function that pads a list "
                "of them in data.collate."
            ) from None
        return tuple(stacked), last


def _call(function: Callable[[Any], Any], argument: object, what: str) -> Any:
    """Calls the user's code. A failure becomes text, since not every exception can be pickled."""
    try:
        return function(argument)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        raise HetpsError(f"{what} failed:\n{text.rstrip()}") from None


def _array(value: Any) -> Array:
    array = np.array(view(value) if is_tensor(value) else value)  # Its owner may reuse it.
    if array.dtype.kind not in "biuf":
        raise InputError(f"a sample holds a {type(value).__name__}; give numbers or tensors.")
    return array
