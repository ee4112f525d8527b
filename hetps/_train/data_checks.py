"""Finds the samples that would spoil a run's figures: NaN, infinity, and unknown test labels."""

import functools
import math
import time
from collections.abc import Iterator, Sequence

import numpy as np

from hetps._core.devices import Array
from hetps._core.errors import InputError
from hetps._data.dataset import Dataset, DataSplit
from hetps._data.images import ImageFolder
from hetps._data.samples import Batch
from hetps._model.interface import Model
from hetps._model.loss import IGNORED
from hetps._train.plan.execution import ExecutionPlan

_READING_SECONDS = 10.0


def check_test_data(plan: ExecutionPlan, dataset: Dataset) -> None:
    """Reads it before training, as far as some seconds allow.

    NaN passes if the loss stays finite: a model or a loss may take it for a missing value.
    """
    model, test = plan.model, dataset.test
    if not test or isinstance(test.samples, ImageFolder):
        return
    weights, deadline = functools.cache(model.scratch_weights), time.monotonic() + _READING_SECONDS
    for rows in _test_batches(plan, test):
        with np.errstate(all="ignore"):
            batch = test.batch(rows)
            check_labels(model, batch.targets, rows, test.samples.source)
            fault = _not_finite(test, rows, batch)
            if fault and not math.isfinite(model.score(weights(), *batch).total):
                raise InputError(f"{fault}; mend or remove it.")
        if time.monotonic() > deadline:
            return


def bad_test_sample(plan: ExecutionPlan, test: DataSplit) -> str | None:
    """Names the first one that is not finite."""
    faults = (_read(test, rows) for rows in _test_batches(plan, test))
    return next(filter(None, faults), None)


def bad_training_sample(
    plan: ExecutionPlan, train: DataSplit, worker: int, minibatch: int
) -> str | None:
    """Names the minibatch's first one that is not finite."""
    return _read(train, plan.attempt.sampler.rows(worker, minibatch), minibatch)


def _test_batches(plan: ExecutionPlan, test: DataSplit) -> Iterator[Array]:
    size = max(worker.batch_size or 1 for worker in plan.layout.workers)
    return (np.arange(start, min(start + size, len(test))) for start in range(0, len(test), size))


def _read(feed: DataSplit, rows: Array, minibatch: int = 0) -> str | None:
    with np.errstate(all="ignore"):
        return _not_finite(feed, rows, feed.batch(rows, minibatch))


def _not_finite(feed: DataSplit, rows: Array, batch: Batch) -> str | None:
    for part, array in (*(("input", each) for each in batch.inputs), ("target", batch.targets)):
        if not (finite := np.isfinite(array)).all():
            row = rows[np.argwhere(~finite)[0, 0]]
            return f"{feed.samples.source}: sample {row} holds NaN or infinity in its {part}"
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
