"""Refuses a job whose rounds the model cannot take, or would train on otherwise than PyTorch."""

from collections.abc import Iterator

import numpy as np

from hetps._core.errors import InputError, count
from hetps._data.dataset import DataSplit
from hetps._model.build import starting_values
from hetps._model.interface import CheckSamples
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.plan.stages import whole

_SAMPLES = 4  # Two micro-batches that batch norm can take.


def verify(plan: ExecutionPlan, feed: DataSplit) -> None:
    """Runs the model's start-up check, for each way in which a worker cuts it."""
    model = plan.model
    # From all over the data, which may be sorted by length or by class.
    rows = np.linspace(0, len(feed), _SAMPLES, endpoint=False, dtype=np.int64)
    pieces = [slice(0, 2), slice(2, None)] if plan.updates.cuts_batches else [slice(None)]
    workers = {table.cuts: n for n, table in enumerate(plan.layout.workers)}.values()
    split = plan.strategy.pipeline.traits.splits_backward
    start = starting_values(model, plan.init, [*model.parameters, *model.state])
    with model.at_full_precision(), np.errstate(all="ignore"):
        cuts = [whole(model, plan.layout.parts(worker), split) for worker in workers]
        model.verify(start, cuts, CheckSamples(*feed.batch(rows), pieces))


def check_minibatches(plan: ExecutionPlan) -> None:
    model, sampler = plan.model, plan.attempt.sampler
    stepwise = [name for name, how in model.buffer_updates.items() if how == "per minibatch"]
    for minibatch in sampler.rounds_of_each_size(min(plan.attempt.start) + 1, plan.attempt.last):
        for worker in range(len(plan.layout.workers)):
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


def warnings(plan: ExecutionPlan) -> Iterator[str]:
    """Where the run may differ from a plain loop, or from one that was never resumed."""
    if plan.model.mixing and plan.updates.cuts_batches:
        part = "micro-batch" if plan.strategy.pipeline.microbatches > 1 else "worker's minibatch"
        yield (
            f"{plan.model.mixing[0]} mixes the samples of a batch, and here it sees one {part} at "
            "a time, so the result differs from that of one process on whole batches"
        )
    for key, hook in plan.hooks().items():
        if not hook.saves_state and (plan.job.checkpoint.periodic or plan.attempt.after):
            yield (
                f"the function of {key} has no state_dict() and load_state_dict(), so any state "
                "that it keeps is in no checkpoint, and starts afresh on a resume"
            )
    yield from plan.model.warnings
