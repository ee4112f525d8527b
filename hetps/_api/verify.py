"""Refuses a job whose rounds the model cannot take, or would train on otherwise than PyTorch."""

import numpy as np

from hetps._data.feed import Feed
from hetps._errors import InputError, count
from hetps._nn.build import starting_values
from hetps._nn.model import Trial
from hetps._runtime.blueprint import Blueprint

_SAMPLES = 4  # Two micro-batches that batch norm can take.


def verify(blueprint: Blueprint, feed: Feed) -> None:
    """Runs the model's start-up check, for each way in which a worker cuts it."""
    model = blueprint.model
    # From all over the data, which may be sorted by length or by class.
    rows = np.linspace(0, len(feed), _SAMPLES, endpoint=False, dtype=np.int64)
    pieces = [slice(0, 2), slice(2, None)] if blueprint.cuts_batches else [slice(None)]
    workers = {table.cuts: n for n, table in enumerate(blueprint.workers)}.values()
    start = starting_values(model, blueprint.init, [*model.parameters, *model.state])
    with model.at_full_precision(), np.errstate(all="ignore"):
        model.verify(start, [*map(blueprint.whole, workers)], Trial(*feed.batch(rows), pieces))


def check_minibatches(blueprint: Blueprint) -> None:
    model, dealer = blueprint.model, blueprint.dealer
    stepwise = [name for name, how in model.buffer_updates.items() if how == "per minibatch"]
    for minibatch in dealer.rounds_of_each_size(
        min(blueprint.leg.start) + 1, blueprint.minibatches
    ):
        for worker in range(len(blueprint.workers)):
            size = dealer.size(worker, minibatch)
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
