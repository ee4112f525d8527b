"""Refuses a job whose rounds the model cannot take, or would train on otherwise than PyTorch."""

import numpy as np

from hetps._core.errors import InputError, count
from hetps._data.dataset import DataSplit
from hetps._model.build import starting_values
from hetps._model.interface import CheckSamples
from hetps._train.plan.execution import ExecutionPlan

_SAMPLES = 4  # Two micro-batches that batch norm can take.


def verify(plan: ExecutionPlan, feed: DataSplit) -> None:
    """Runs the model's start-up check, for each way in which a worker cuts it."""
    model = plan.model
    # From all over the data, which may be sorted by length or by class.
    rows = np.linspace(0, len(feed), _SAMPLES, endpoint=False, dtype=np.int64)
    pieces = [slice(0, 2), slice(2, None)] if plan.cuts_batches else [slice(None)]
    workers = {table.cuts: n for n, table in enumerate(plan.workers)}.values()
    start = starting_values(model, plan.init, [*model.parameters, *model.state])
    with model.at_full_precision(), np.errstate(all="ignore"):
        model.verify(start, [*map(plan.whole, workers)], CheckSamples(*feed.batch(rows), pieces))


def check_minibatches(plan: ExecutionPlan) -> None:
    model, sampler = plan.model, plan.sampler
    stepwise = [name for name, how in model.buffer_updates.items() if how == "per minibatch"]
    for minibatch in sampler.rounds_of_each_size(min(plan.attempt.start) + 1, plan.minibatches):
        for worker in range(len(plan.workers)):
            size = sampler.size(worker, minibatch)
            if 0 < size < model.fewest_samples:
                why = f"{(*model.mixing, 'the model or its loss')[0]} needs two or more"
            elif not size and stepwise:
                why = f"the buffer {stepwise[0]} changes with every forward pass"
            else:
                continue
            raise InputError(
                f"minibatch {minibatch} of worker {worker} would have {count(size, 'sample')}, but "
                f"{why}; choose another batch_size, or leave a few samples out."
            )
