"""Checks a job against its model and its data, before any rank trains."""

import os

import numpy as np

from hetps._data import samples
from hetps._data.samples import Dataset
from hetps._errors import InputError
from hetps._job.spec import Job
from hetps._nn.build import build_model, check_init
from hetps._runtime.blueprint import Blueprint


def prepare(job: Job) -> tuple[Blueprint, Dataset]:
    model, dataset = build_model(job.model, job.train.seed), samples.load(job.data)
    blueprint = Blueprint(job, model, len(dataset.train))
    _check_memory(blueprint)
    if dataset.test and dataset.test.x[0].size != dataset.train.x[0].size and not job.model.torch:
        raise InputError(
            f"the samples in {dataset.test.source} have {dataset.test.x[0].size} values each, and "
            f"those in {dataset.train.source} {dataset.train.x[0].size}; prepare both alike."
        )
    if job.model.init:
        check_init(model, job.model.init)
    for split in filter(None, (dataset.train, dataset.test)):
        classes = model.classes(split.inputs(slice(1), model.dtype), split.source)
        largest = max(abs(float(split.x.min())), abs(float(split.x.max())))
        if largest > float(np.finfo(model.dtype).max):
            raise InputError(
                f"{split.source} holds {largest:g}, which {model.dtype} cannot; scale the data."
            )
        lowest, highest = int(split.y.min()), int(split.y.max())
        if lowest < 0 or highest >= classes:
            raise InputError(
                f"{split.source} has the label {lowest if lowest < 0 else highest}, but the "
                f"model's classes are 0 to {classes - 1}; number the labels from 0, or give the "
                "model's last layer one output per class."
            )
    if job.train.target_accuracy and dataset.test is None:
        raise InputError("train.target_accuracy needs test data; set data.test, or remove it.")
    return blueprint, dataset


def _check_memory(blueprint: Blueprint) -> None:
    """Rank 0 holds the whole model, to evaluate and to save it."""
    needed = sum(block.size * block.dtype.itemsize for block in blueprint.blocks)
    there = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > there:
        raise InputError(
            f"the model's weights take {needed / 2**30:,.0f} GiB, and this host has "
            f"{there / 2**30:,.0f} GiB; choose a smaller model."
        )
