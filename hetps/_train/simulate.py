"""Runs a job's real workers and servers in this process, on a virtual clock."""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from hetps._comm.transport.simulated import Simulation
from hetps._core import interruption
from hetps._core.devices import HOST, META, Array
from hetps._core.threads import threads_in_use
from hetps._costmodel.hardware import ClusterHardware
from hetps._costmodel.topology import Placement
from hetps._data.dataset import Dataset, DataSplit
from hetps._data.samples import Batch
from hetps._formats.cluster import Cluster
from hetps._formats.job import Job
from hetps._train.checkpoint.store import Checkpoint
from hetps._train.data_checks import check_test_data
from hetps._train.folder import RunFolder
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.prepare import prepare
from hetps._train.rank import RankStatus, run_rank
from hetps._train.run_io import Display, Outcome, RunIO, no_display


class _Unread(DataSplit):
    def batch(self, rows: Array, minibatch: int = 0) -> Batch:
        return Batch((META.empty(len(rows), np.uint8),), META.empty(len(rows), np.int64))


class SimulatedRun:
    """A blueprint on its site, or without one on the job's own devices at typical speeds."""

    def __init__(self, plan: ExecutionPlan, dataset: Dataset) -> None:
        job, model, self.plan = plan.job, plan.model, plan
        topology = plan.budget.topology
        self.placements = [
            placement
            for w in plan.workers
            for stage in plan.budget.pipeline(w).placements
            for placement in stage.members
        ]
        hosts = job.hosts or [self.placements[0].host] * job.ranks
        self.placements += [Placement(hosts[rank]) for rank in plan.servers]
        self._hardware = ClusterHardware(topology, self.placements)
        # Loaders are processes, which would let the wall clock into the order of events.
        feed = dataclasses.replace(dataset.train, settings=replace(job.data, loaders=0))
        unread = _Unread(feed.samples, feed.settings, feed.dtype, feed.seed)
        self.dataset = (
            dataclasses.replace(dataset, train=feed) if model.computes else Dataset(unread, None)
        )

    def run(
        self, run_io: RunIO, seed: int, interrupted: Callable[[], bool] = lambda: False
    ) -> tuple[Outcome, Simulation]:
        """`seed` is for the cluster's noise."""
        plan, device = self.plan, HOST if self.plan.model.computes else META
        simulation = Simulation(plan.job.ranks, self._hardware, seed)
        with np.errstate(all="ignore"):
            outcome, *_ = simulation.run(
                lambda t: run_rank(
                    t,
                    device,
                    plan,
                    self.dataset,
                    None if t.rank else run_io,
                    RankStatus(None, interrupted),
                )
            )
        assert outcome
        return outcome, simulation


def prepare_simulation(
    job: Job,
    cluster: Cluster | None = None,
    timing_only: bool = False,
    resumed: Checkpoint | None = None,
) -> SimulatedRun:
    return SimulatedRun(*prepare(job, cluster, timing_only, resumed))


def simulate(
    simulated_run: SimulatedRun,
    out: Path | RunFolder,
    display: Display = no_display,
    seed: int | None = None,
) -> dict[str, Any]:
    """Writes the run's folder but for its report, and returns the summary."""
    plan = simulated_run.plan
    with RunFolder(out) if isinstance(out, Path) else nullcontext(out) as folder:
        if summary := folder.finished(plan):
            return summary
        check_test_data(plan, simulated_run.dataset)
        folder.start(plan)
        threads = threads_in_use() if plan.model.computes else 1
        with (
            interruption.deferred() as interrupted,
            display(plan) as show,
            folder.run_io(plan, show, threads, simulated=True) as run_io,
        ):
            seed = plan.job.train.seed if seed is None else seed
            outcome, _ = simulated_run.run(run_io, seed, interrupted)
        return folder.finish(plan, outcome, simulated_run.dataset, simulated=True)
