"""Finds the samples that would spoil a run's figures: NaN, infinity, and unknown test labels."""

import functools
import math
import time
from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from hetps._core.devices import Array
from hetps._core.errors import InputError
from hetps._data.dataset import Dataset, DataSplit
from hetps._data.images import ImageFolder
from hetps._data.labels import IGNORED
from hetps._data.samples import Batch
from hetps._model.interface import Model
from hetps._train.evaluation import batches
from hetps._train.plan.execution import ExecutionPlan

_READING_SECONDS = 10.0


def check_test_data(plan: ExecutionPlan, dataset: Dataset) -> None:
    """Reads the test data before training, for at most some seconds, and refuses a bad sample.

    NaN passes if the loss stays finite: a model or a loss may take it for a missing value.
    """
    model, test = plan.model, dataset.test
    if model.longest_sequence and plan.job.data.dataset:
        _check_lengths(model, dataset.train, max(plan.attempt.batch_sizes))
    if not test or isinstance(test.samples, ImageFolder):
        return
    weights, deadline = functools.cache(model.scratch_weights), time.monotonic() + _READING_SECONDS
    for rows in batches(test, max(plan.attempt.batch_sizes)):
        with np.errstate(all="ignore"):
            batch = test.batch(rows)
            check_labels(model, batch.targets, rows, test.samples.source)
            model.check_length(batch.inputs, test.samples.source)
            fault = _not_finite(test, rows, batch)
            if fault and not math.isfinite(model.score(weights(), *batch).total):
                raise InputError(f"{fault}; mend or remove it.")
        if time.monotonic() > deadline:
            return


def _check_lengths(model: Model, train: DataSplit, batch_size: int) -> None:
    """As much of the data as there is time for. Training checks each batch again."""
    deadline = time.monotonic() + _READING_SECONDS / 2
    for rows in takewhile(lambda _: time.monotonic() < deadline, batches(train, batch_size)):
        model.check_length(train.batch(rows).inputs, train.samples.source)


def bad_test_sample(test: DataSplit, batch_size: int) -> str | None:
    """Names the first test sample that is not finite."""
    return next(filter(None, (bad_sample(test, rows) for rows in batches(test, batch_size))), None)


def bad_sample(split: DataSplit, rows: Array, minibatch: int = 0) -> str | None:
    """Names the first sample among `rows` that is not finite."""
    with np.errstate(all="ignore"):
        return _not_finite(split, rows, split.batch(rows, minibatch))


def _not_finite(split: DataSplit, rows: Array, batch: Batch) -> str | None:
    for part, array in (*(("input", each) for each in batch.inputs), ("target", batch.targets)):
        if not (finite := np.isfinite(array)).all():
            row = rows[np.argwhere(~finite)[0, 0]]
            return f"{split.samples.source}: sample {row} holds NaN or infinity in its {part}"
    return None


def check_labels(model: Model, labels: Array, rows: Sequence[int] | Array, source: str) -> None:
    """Refuses a label that is none of the model's classes. `rows` are the samples' numbers."""
    if not (classes := model.classes):
        return
    for place in np.argwhere(((labels < 0) | (labels >= classes)) & (labels != IGNORED))[:1]:
        raise InputError(
            f"{source}: sample {rows[place[0]]} has the label {labels[*place]}, but the model's "
            f"classes are 0 to {classes - 1}; number the labels from 0, or give the model's last "
            "layer one output per class."
        )
