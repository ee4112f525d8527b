"""Tunes a learning rate, in the same way for every method."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from hetps._study.results import Result
from hetps._study.runner import Run, Runner

TUNING_SEED = 100
_MOST_RATES = 8


class Tuned(NamedTuple):
    """The best of the rates that were tried, and its run."""

    rate: float
    tried: list[float]
    result: Result

    @property
    def grid(self) -> str:
        edge = ", at the edge" * (self.rate in (self.tried[0], self.tried[-1]))
        return f"{self.tried[0]:.2g} to {self.tried[-1]:.2g}{edge}"


def with_rate(run: Run, rate: float, seed: int, most_seconds: float = math.inf) -> Run:
    limit = math.ceil(most_seconds) if most_seconds < math.inf else None
    train = replace(run.job.train, seed=seed, max_seconds=limit)
    job = replace(run.job, train=train, optimizer=replace(run.job.optimizer, lr=rate))
    return run._replace(name=f"{run.name}-lr{rate:g}-seed{seed}", job=job)


def tune(runner: Runner, run: Run) -> Tuned:
    """Halves and doubles the job's rate, until the soonest to its target has a worse on each side.

    A run is stopped once it is later than the best. Misses are ranked by their best accuracy.
    """
    target, best = run.job.train.target_accuracy or 1, run.job.optimizer.lr or 1
    results = {best: runner.simulate(with_rate(run, best, TUNING_SEED))}

    def badness(rate: float) -> tuple[float, float]:
        return results[rate].reached(target)[0], -results[rate].best_accuracy

    while untried := [rate for rate in (best / 2, best * 2) if rate not in results]:
        if len(results) == _MOST_RATES:
            break
        limit = results[best].curve[-1][0] if badness(best)[0] < math.inf else math.inf
        results[untried[0]] = runner.simulate(with_rate(run, untried[0], TUNING_SEED, limit))
        best = min(results, key=badness)
    return Tuned(best, sorted(results), results[best])
