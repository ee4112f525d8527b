"""Reads the user's own map-style dataset, in which `dataset[i]` is a pair or a dict."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hetps._core.devices import Array, is_tensor, view
from hetps._core.errors import HetpsError, InputError
from hetps._core.seeding import seed_everything
from hetps._data.samples import Batch
from hetps._data.structure import FLAT, LABELS, Structure, flattened, is_nested, tree_spec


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
        self.structure: Structure | None = None
        """That of the first batch, which all others must have too."""

    def __len__(self) -> int:
        return len(self._dataset)

    def item(self, row: int) -> Any:
        return _call(self._dataset.__getitem__, row, f"sample {row} of {self.source}")

    def fetch(self, rows: Array, seed: tuple[int, ...]) -> Batch:
        items = []
        for row in rows.tolist():
            seed_everything(hash((*seed, row)))  # So that its augmentations repeat.
            items.append(self.item(row))
        if self._collate:
            leaves, structure = self._leaves(
                _call(self._collate, items, "data.collate"), len(items)
            )
        else:
            leaves, structure = self._stack(items)
        self._insist_on(structure)
        if any(array.shape[:1] != rows.shape for array in leaves):
            raise InputError("data.collate must return tensors with one row for each sample.")
        return Batch(tuple(leaves[:-1]), leaves[-1])

    def _leaves(self, item: Any, rows: int | None = None) -> tuple[list[Array], Structure]:
        """The arrays of a sample or a batch of `rows`, with the targets last, and how they nest."""

        def holds_arrays(value: Any) -> bool:
            # Arrays of one shape stand for their stack, as in NumPy, wherever that can be meant.
            shapes = {getattr(each, "shape", None) for each in value} if is_nested(value) else {}
            stacks = len(shapes) == 1 and None not in shapes and rows in (None, len(value))
            return is_nested(value) and not (stacks and self.structure in (None, FLAT))

        if isinstance(item, Mapping):
            inputs, targets = item, item.get(LABELS)
        elif isinstance(item, tuple | list) and len(item) == 2:
            inputs, targets = item
        else:
            raise InputError(
                f"{self.source} gave a {type(item).__name__}; it must give (input, target), or one "
                "dict of the model's keywords. For anything else, name a function in data.collate."
            )
        given = inputs if isinstance(inputs, tuple) else (inputs,)
        if not any(map(holds_arrays, (*given, targets))):
            return [*map(_array, (*given, targets))], FLAT
        is_apart = inputs is not item and holds_arrays(targets)
        leaves, spec = flattened((inputs, targets) if is_apart else (inputs,))
        arrays = [*map(_array, leaves)]
        # Nested targets travel with the inputs, so the targets' own place only counts the samples.
        blank = np.zeros(arrays[0].shape[:1] if rows else (), np.int64)
        last = blank if is_apart or targets is None or holds_arrays(targets) else _array(targets)
        return [*arrays, last], Structure(spec, inputs is item)

    def _stack(self, items: list[Any]) -> tuple[list[Array], Structure]:
        rows, structures = zip(*map(self._leaves, items), strict=True)
        for structure in structures:
            self._insist_on(structure)
        try:
            return [np.stack(column) for column in zip(*rows, strict=True)], structures[0]
        except ValueError:
            raise InputError(
                f"the samples of {self.source} differ in shape; name a function that pads a list "
                "of them in data.collate."
            ) from None

    def _insist_on(self, structure: Structure) -> None:
        self.structure = self.structure or structure
        if structure != self.structure:
            forms = (_form(each) for each in (self.structure, structure))
            raise InputError(
                f"{self.source} gave both {' and '.join(forms)}; all samples and batches need the "
                "same keys and nesting."
            )


def _form(structure: Structure) -> str:
    if not structure.spec:
        return "plain arrays"
    spec = tree_spec(structure.spec)
    return str(spec.unflatten([...] * spec.num_leaves)[0]).replace("Ellipsis", "...")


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
        raise InputError(
            f"a sample holds a {type(value).__name__}; give numbers or tensors, or name a function "
            "that makes them in data.collate."
        )
    return array
