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
    origin: str
    """NP, ED, HD or SEARCH."""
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
        """Of the device that needs most."""
        return max(max(fit.needs) for fit in self.fits)

    @property
    def merit(self) -> float:
        """The speed, less a toll on what would be a pity to pay for next to nothing."""
        ranks = len(devices_of(self.grouping)) + len(self.servers.hosts)
        return self.speed / (1 + 0.004 * self.staleness + 0.01 * math.log2(ranks))

    def job(self, job: Job, topology: Topology) -> Job:
        taken: Counter[Placement] = Counter()

        def device(placement: Placement) -> str:
            """With its number, where nothing else would tell a host's GPUs apart."""
            kind, here = (
                topology.device_costs(placement).kind,
                topology.hosts[placement.host].devices,
            )
            gpus = [name for name in here if topology.kinds[name].device == "cuda"]
            if kind.device == "cpu" or kind.hardware or len(set(gpus)) == 1:
                return kind.device
            taken[placement] += 1
            alike = [number for number, name in enumerate(gpus) if name == kind.name]
            return f"cuda:{alike[taken[placement] - 1]}"

        def worker(fit: Fit) -> WorkerConfig:
            names = (
                tuple(map(device, s.members)) if s.helpers else device(s) for s in fit.placements
            )
            table = on_placements(
                WorkerConfig(tuple(names), cuts=fit.cuts, batch_size=fit.batch_size), fit.placements
            )
            return fit.pipeline.with_splits(table, fit.cuts)

        workers = map(worker, self.fits)
        kinds = (topology.device_costs(placement).kind for placement in devices_of(self.grouping))
        hosts, local = self.servers
        optimizer = job.optimizer
        has_momentum = optimizer.momentum or optimizer.name != "sgd"
        if (
            optimizer.lookahead is None
            and has_momentum
            and strategy_of(job).rule.global_threshold != 0
        ):
            optimizer = replace(optimizer, lookahead=True)
        return replace(
            self.settings.apply(job),
            optimizer=optimizer,
            sync=replace(
                job.sync,
                servers=len(hosts),
                hosts=hosts or None,
                sharding="local" if local else "even",
            ),
            plan=PlanConfig(
                float(f"{self.speed:.4g}"), {k.name: k.hardware for k in kinds if k.hardware}
            ),
            worker=tuple(replace(w, count=len([*alike])) for w, alike in groupby(workers)),
        )
