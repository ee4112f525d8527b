"""Runs a job's real workers and servers in this process, on a virtual clock."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from hetps._comm.subgroups import plain_groups
from hetps._comm.transport.base import Transport
from hetps._comm.transport.simulated import Simulation
from hetps._core import interruption
from hetps._core.devices import META, Array
from hetps._core.threads import threads_in_use
from hetps._costmodel.hardware import ClusterNetwork, SimulatedProcessor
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
    """The data of a timing-only run. Its batches have the right length, and no values."""

    def batch(self, rows: Array, minibatch: int = 0) -> Batch:
        return Batch((META.empty(len(rows), np.uint8),), META.empty(len(rows), np.int64))


class SimulatedRun:
    """A plan, ready to run with all of its ranks in this process.

    The ranks are placed on the plan's cluster. Without one, they are the job's own devices at
    typical speeds.
    """

    def __init__(self, plan: ExecutionPlan, dataset: Dataset) -> None:
        job, self.plan, self._topology = plan.job, plan, plan.costs.topology
        stages = (s for worker in job.workers for s in plan.costs.pipeline(worker).placements)
        self.placements = [placement for stage in stages for placement in stage.members]
        hosts = job.hosts or [self.placements[0].host] * job.ranks
        self.placements += [Placement(hosts[rank]) for rank in plan.layout.servers]
        # Loaders are processes, which would let the wall clock into the order of events.
        train = dataclasses.replace(dataset.train, settings=replace(job.data, loaders=0))
        self.dataset = dataclasses.replace(dataset, train=train)
        if plan.host is META:
            self.dataset = Dataset(_Unread(train.samples, job.data, train.dtype, train.seed), None)

    def run(
        self, run_io: RunIO, seed: int, interrupted: Callable[[], bool] = lambda: False
    ) -> tuple[Outcome, Simulation]:
        """Runs the job once. `seed` is for the cluster's noise."""
        plan, topology = self.plan, self._topology
        simulation = Simulation(ClusterNetwork(topology, self.placements), seed)

        async def rank(transport: Transport) -> Outcome | None:
            me, status = transport.rank, RankStatus(None, interrupted)
            processor = SimulatedProcessor(simulation, me, topology, self.placements[me])
            groups = plain_groups(transport, plan.layout.process_groups)
            own_io = None if me else run_io
            return await run_rank(processor, plan.host, groups, plan, self.dataset, own_io, status)

        with np.errstate(all="ignore"):
            outcome, *_ = simulation.run(rank)
        assert outcome
        return outcome, simulation


def prepare_simulation(
    job: Job,
    cluster: Cluster | None = None,
    timing_only: bool = False,
    resumed: Checkpoint | None = None,
) -> SimulatedRun:
    """As `prepare`, for a simulation."""
    return SimulatedRun(*prepare(job, cluster, timing_only, resumed))


def simulate(
    run: SimulatedRun, folder: RunFolder, display: Display = no_display, seed: int | None = None
) -> dict[str, Any]:
    """Simulates the run into its folder, and returns the summary."""
    plan = run.plan
    with folder:
        if not (summary := folder.finished(plan)):
            check_test_data(plan, run.dataset)
            folder.start(plan)
            with (
                interruption.deferred() as interrupted,
                display(plan) as show,
                folder.run_io(plan, show, threads_in_use(), simulated=True) as run_io,
            ):
                seed = plan.job.train.seed if seed is None else seed
                outcome, _ = run.run(run_io, seed, interrupted)
            summary = folder.finish(plan, outcome, run.dataset)
        folder.write_report(plan, summary)
    return summary
