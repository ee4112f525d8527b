"""Checks a job against its model and its data, before any rank trains."""

from hetps._data import samples
from hetps._data.samples import Dataset
from hetps._errors import InputError
from hetps._job.spec import Job
from hetps._nn.build import build_model, check_init
from hetps._runtime.blueprint import Blueprint


def prepare(job: Job) -> tuple[Blueprint, Dataset]:
    model, dataset = build_model(job.model, job.train.seed), samples.load(job.data)
    blueprint = Blueprint(job, model, len(dataset.train))
    if job.model.init:
        check_init(model, job.model.init)
    for split in filter(None, (dataset.train, dataset.test)):
        classes = model.classes(split.inputs(slice(1), model.dtype), split.source)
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
