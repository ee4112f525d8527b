"""Calls `train.metric` on a batch of test samples, and gives sums that add up over batches."""

from collections.abc import Mapping
from typing import Any

import torch

from hetps._core.errors import InputError
from hetps._data.structure import Structure
from hetps._formats import references


class Metric:
    """The user's function from an output and its targets to a figure, or to a dict of figures.

    A figure is a mean over the batch's samples, or a pair of a sum and a count.
    """

    def __init__(self, reference: str, structure: Structure) -> None:
        self._function = references.load(reference, "train.metric")
        self._name = getattr(self._function, "__name__", "metric")
        self._is_paired = structure.has_nested_targets

    def __call__(self, output: Any, targets: torch.Tensor) -> dict[str, tuple[float, float]]:
        with torch.no_grad():
            value = self._function(*(output if self._is_paired else (output, targets)))
        figures, rows = value if isinstance(value, Mapping) else {self._name: value}, len(targets)
        try:
            return {
                str(name): (float(each[0]), float(each[1]))
                if isinstance(each, tuple | list) and len(each) == 2
                else (float(each) * rows, rows)
                for name, each in figures.items()
            }
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"train.metric returned {value!r:.80}; it must return a number, a pair of a sum "
                "and a count, or a dict of those."
            ) from None
