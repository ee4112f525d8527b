"""Chooses among sync modes, by the time that each is expected to take to the same loss."""

import csv
import io
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from hetps._core.errors import InputError, warn
from hetps._formats.cluster import Cluster
from hetps._formats.job import Job, PipelineConfig
from hetps._planner.plan import Constraints, SearchResult, plan
from hetps._sync.modes import MODES
from hetps._sync.strategy import strategy_of
from hetps._train.defaults import check_combination
from hetps._train.metrics import HEADING
from hetps._train.run_io import RunFiles, RunIO
from hetps._train.simulate import prepare_simulation

USUAL_MODES = ("bsp", "wsp", "diloco")

# In multiples of synchronous training's samples. The studies find 1.2 to over 2 for stale weights.
_WITH_STALE_WEIGHTS = 2.0
_RATES = (1, 0.5, 2, 0.25)  # A tie goes to the first.
_POINTS = 10


class ModeEstimate(NamedTuple):
    """One mode's best plan, and how many samples it needs for the progress of one in the best."""

    found: SearchResult
    samples: float

    @property
    def progress(self) -> float:
        """Its speed, in the samples/s of a mode that wastes none."""
        return self.found.ranking[0].speed / self.samples


def compare_modes(
    job: Job, cluster: Cluster | None, constraints: Constraints, modes: Sequence[str], rounds: int
) -> list[ModeEstimate]:
    """Plans the job in each mode that can run it; the soonest comes first.

    With `rounds`, simulated trials of that length tune each mode's learning rate and count its
    samples. Otherwise typical counts are assumed.
    """
    plans, refusals = [], {}
    for mode in dict.fromkeys(modes):
        try:
            check_combination(changed := _in_mode(job, mode))
            plans.append(plan(changed, cluster, constraints))
        except InputError as error:
            refusals[mode] = error
    if not plans:
        raise refusals[modes[0]]
    for mode, reason in refusals.items():
        warn(f"{mode} is left out: {reason}")
    estimates = _tried(plans, cluster, rounds) if rounds else [*map(_assumed, plans)]
    return sorted(estimates, key=lambda each: -each.progress)


def _in_mode(job: Job, name: str) -> Job:
    if name == job.sync.mode:
        return job
    mode, keys = MODES[name], job.pipeline
    servers = int(mode.needs_server or (mode.allows_server and job.sync.compress != "none"))
    sync = replace(job.sync, mode=name, servers=servers, hosts=None, sharding="even")
    pipeline = PipelineConfig(
        mode.partner, mode.default_in_flight(1), keys.microbatches, keys.chunks
    )
    return replace(job, sync=sync, pipeline=pipeline)


def _assumed(found: SearchResult) -> ModeEstimate:
    rule = strategy_of(found.job).rule
    is_fresh = rule.global_threshold == 0 or (rule.outer and rule.bound == 0 and rule.delay == 1)
    return ModeEstimate(found, 1 if is_fresh else _WITH_STALE_WEIGHTS)


def _tried(plans: list[SearchResult], cluster: Cluster | None, rounds: int) -> list[ModeEstimate]:
    """Counts how soon the mode that learns most from the trial reached each one's last loss."""
    tuned = []
    for found in plans:
        optimizer = found.job.optimizer
        rates = [optimizer.lr * factor for factor in _RATES] if optimizer.lr else [optimizer.lr]
        jobs = [replace(found.job, optimizer=replace(optimizer, lr=rate)) for rate in rates]
        trials = ((_losses(each, cluster, rounds), each) for each in jobs)
        losses, job = min(trials, key=lambda trial: trial[0][-1])
        tuned.append((losses, SearchResult(job, found.topology, found.ranking, found.frontier)))
    best = np.minimum.accumulate(min((losses for losses, _ in tuned), key=lambda own: own[-1]))
    if not math.isfinite(best[-1]):
        raise InputError("every trial diverged; lower optimizer.lr, or plan without --trials.")
    shares = np.arange(1, len(best) + 1) / len(best)

    def samples(last: float) -> float:
        return 1 / float(np.interp(-last, -best, shares)) if math.isfinite(last) else math.inf

    return [ModeEstimate(found, samples(min(losses))) for losses, found in tuned]


def _losses(job: Job, cluster: Cluster | None, rounds: int) -> list[float]:
    """The mean training loss in each tenth of a simulated run; infinite if it diverges."""
    train = replace(job.train, steps=rounds, epochs=None, eval_every=rounds, target_accuracy=None)
    train = replace(train, max_seconds=None, callback=None, tensorboard=None)
    run, text = prepare_simulation(replace(job, train=train), cluster), io.StringIO()
    outcome, _ = run.run(RunIO(RunFiles(io.BytesIO(), io.BytesIO(), text)), job.train.seed)
    if outcome.reason == "diverged":
        return [math.inf]
    rows = csv.DictReader((HEADING + text.getvalue()).splitlines())
    losses = [float(row["loss"]) for row in rows if row["loss"]]
    return [statistics.fmean(part) for part in np.array_split(losses, min(_POINTS, len(losses)))]
