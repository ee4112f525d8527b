"""One way to run the job on the cluster, and its job file."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from msgspec.structs import replace

from hetps._costmodel.placement import on_placements
from hetps._costmodel.topology import Placement, Topology
from hetps._formats.job import Job, PlanConfig, WorkerConfig
from hetps._planner.fitting import Fit
from hetps._planner.groupings import Grouping, devices_of
from hetps._planner.settings import PipelineSettings
from hetps._planner.traffic import Estimate, Servers
from hetps._sync.strategy import strategy_of

SEARCH = "search"


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way to run the job: its settings, workers and servers, with their predicted speed."""

    origin: str
    """Where its grouping came from: NP, ED, HD or SEARCH."""
    settings: PipelineSettings
    fits: Sequence[Fit]
    servers: Servers
    estimate: Estimate
    staleness: int
    """The local bound, plus the wave's length beyond 1."""
    simulated: bool = False

    @property
    def name(self) -> str:
        return "ED-local" if self.origin == "ED" and self.servers.local else self.origin

    @property
    def grouping(self) -> Grouping:
        return tuple(fit.placements for fit in self.fits)

    @property
    def speed(self) -> float:
        return sum(fit.batch_size for fit in self.fits) / self.estimate.seconds

    @property
    def memory(self) -> float:
        """The peak bytes of the device that needs most."""
        return max(max(fit.needs) for fit in self.fits)

    @property
    def score(self) -> float:
        """The speed, less small penalties, to favour less staleness and fewer ranks."""
        ranks = len(devices_of(self.grouping)) + len(self.servers.hosts)
        return self.speed / (1 + 0.004 * self.staleness + 0.01 * math.log2(ranks))

    def job(self, job: Job, topology: Topology) -> Job:
        """The user's job, with this candidate's choices written into it."""
        taken: Counter[Placement] = Counter()

        def device(placement: Placement) -> str:
            """Its name, with its number if nothing else would tell a host's GPUs apart."""
            kind, here = topology.costs_of(placement).kind, topology.hosts[placement.host].devices
            gpus = [name for name in here if topology.kinds[name].device == "cuda"]
            if kind.device == "cpu" or kind.hardware or len(set(gpus)) == 1:
                return kind.device
            taken[placement] += 1
            alike = [number for number, name in enumerate(gpus) if name == kind.name]
            return f"cuda:{alike[taken[placement] - 1]}"

        def worker(fit: Fit) -> WorkerConfig:
            stages = fit.placements
            names = (tuple(map(device, s.members)) if s.helpers else device(s) for s in stages)
            table = WorkerConfig(tuple(names), cuts=fit.cuts, batch_size=fit.batch_size)
            return fit.pipeline.with_splits(on_placements(table, stages), fit.cuts)

        workers = tuple(replace(w, count=len([*n])) for w, n in groupby(map(worker, self.fits)))
        kinds = (topology.costs_of(each).kind for each in devices_of(self.grouping))
        hardware = {kind.name: kind.hardware for kind in kinds if kind.hardware}
        plan = PlanConfig(float(f"{self.speed:.4g}"), hardware)
        hosts, sharding = self.servers.hosts, "local" if self.servers.local else "even"
        sync = replace(job.sync, servers=len(hosts), hosts=hosts or None, sharding=sharding)
        optimizer, is_stale = job.optimizer, strategy_of(job).rule.global_threshold != 0
        has_momentum = optimizer.momentum or optimizer.name != "sgd"
        if optimizer.lookahead is None and has_momentum and is_stale:
            optimizer = replace(optimizer, lookahead=True)
        job = self.settings.apply(job)
        return replace(job, optimizer=optimizer, sync=sync, plan=plan, worker=workers)
