"""Runs a job's real workers and servers in this process, on a virtual clock."""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from hetps._api import interruption
from hetps._api.cores import threads_in_use
from hetps._api.data_checks import check_test_data
from hetps._api.folder import RunFolder
from hetps._api.prepare import prepare
from hetps._cluster.hardware import SeatedHardware
from hetps._cluster.site import Seat
from hetps._cluster.spec import Cluster
from hetps._data.feed import Dataset, Feed
from hetps._data.samples import Batch
from hetps._devices import HOST, NOWHERE, Array
from hetps._job.spec import Job
from hetps._runtime.blueprint import Blueprint
from hetps._runtime.checkpoints import Checkpoint
from hetps._runtime.desk import Desk, Display, Outcome, no_display
from hetps._runtime.rank import Senses, play
from hetps._transport.simulated import Simulation


class _Unread(Feed):
    def batch(self, rows: Array, minibatch: int = 0) -> Batch:
        return Batch((NOWHERE.empty(len(rows), np.uint8),), NOWHERE.empty(len(rows), np.int64))


class Rehearsal:
    """A blueprint on its site, or without one on the job's own devices at typical speeds."""

    def __init__(self, blueprint: Blueprint, dataset: Dataset) -> None:
        job, model, self.blueprint = blueprint.job, blueprint.model, blueprint
        site = blueprint.budget.site
        self.seats = [
            seat
            for w in blueprint.workers
            for stage in blueprint.budget.pipeline(w).seats
            for seat in stage.members
        ]
        hosts = job.hosts or [self.seats[0].host] * job.ranks
        self.seats += [Seat(hosts[rank]) for rank in blueprint.servers]
        self._hardware = SeatedHardware(site, self.seats)
        # Loaders are processes, which would let the wall clock into the order of events.
        feed = dataclasses.replace(dataset.train, settings=replace(job.data, loaders=0))
        unread = _Unread(feed.samples, feed.settings, feed.dtype, feed.seed)
        self.dataset = (
            dataclasses.replace(dataset, train=feed) if model.computes else Dataset(unread, None)
        )

    def run(
        self, desk: Desk, seed: int, interrupted: Callable[[], bool] = lambda: False
    ) -> tuple[Outcome, Simulation]:
        """`seed` is for the cluster's noise."""
        blueprint, device = self.blueprint, HOST if self.blueprint.model.computes else NOWHERE
        simulation = Simulation(blueprint.job.ranks, self._hardware, seed)
        with np.errstate(all="ignore"):
            outcome, *_ = simulation.run(
                lambda t: play(
                    t,
                    device,
                    blueprint,
                    self.dataset,
                    None if t.rank else desk,
                    Senses(None, interrupted),
                )
            )
        assert outcome
        return outcome, simulation


def rehearse(
    job: Job,
    cluster: Cluster | None = None,
    timing_only: bool = False,
    resumed: Checkpoint | None = None,
) -> Rehearsal:
    return Rehearsal(*prepare(job, cluster, timing_only, resumed))


def simulate(
    rehearsal: Rehearsal,
    out: Path | RunFolder,
    display: Display = no_display,
    seed: int | None = None,
) -> dict[str, Any]:
    """Writes the run's folder but for its report, and returns the summary."""
    blueprint = rehearsal.blueprint
    with RunFolder(out) if isinstance(out, Path) else nullcontext(out) as folder:
        if summary := folder.finished(blueprint):
            return summary
        check_test_data(blueprint, rehearsal.dataset)
        folder.start(blueprint)
        threads = threads_in_use() if blueprint.model.computes else 1
        with (
            interruption.deferred() as interrupted,
            display(blueprint) as show,
            folder.desk(blueprint, show, threads, simulated=True) as desk,
        ):
            seed = blueprint.job.train.seed if seed is None else seed
            outcome, _ = rehearsal.run(desk, seed, interrupted)
        return folder.finish(blueprint, outcome, rehearsal.dataset, simulated=True)
