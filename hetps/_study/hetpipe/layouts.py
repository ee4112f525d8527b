"""The paper's ways to lay a model out on a cluster, as jobs."""

from collections.abc import Sequence
from functools import cache
from itertools import islice, permutations

from msgspec.structs import replace

from hetps._costmodel.pipeline import PipelineCostModel
from hetps._costmodel.placement import on_placements
from hetps._costmodel.topology import Topology
from hetps._costmodel.workload import StageWorkload
from hetps._formats.cluster import Cluster
from hetps._formats.job import Job, PipelineConfig, PlanConfig, SyncConfig, WorkerConfig
from hetps._planner import groupings
from hetps._planner.fitting import Fitter
from hetps._planner.groupings import DeviceGroup, Grouping
from hetps._train.prepare import load

_MOST_ORDERS = 120
_loaded = cache(lambda model, data: load(Job(model=model, data=data, worker=()), True)[1].profile)


class Layouts:
    """Makes one model's jobs on a cluster, each with its best order of devices and cuts."""

    def __init__(self, job: Job, cluster: Cluster) -> None:
        """`job` gives all but the workers, the schedule and the sync mode."""
        # Slowed devices without a profile are a model, to which the real ranks then keep.
        if all(kind.slowdown > 1 and not kind.profile for kind in cluster.kind):
            job = replace(job, train=replace(job.train, emulation="modelled"))
        self.job, self.cluster = job, cluster
        self.topology = Topology(cluster, _loaded(job.model, job.data))
        self.speed = Fitter(self.topology).speed
        self.allocations = groupings.named(self.topology, self.speed)
        """NP, and where the devices differ enough, ED and HD."""

    def hetpipe(self, grouping: Grouping, Nm: int, local: bool = True, D: int = 0) -> Job | None:
        """With a server on each host that is used. None if a device's memory is too small."""
        hosts = tuple(dict.fromkeys(device.host for group in grouping for device in group))
        sharding = "local" if local else "even"
        sync = SyncConfig("wsp", D, len(hosts), "lazy", hosts=hosts, sharding=sharding)  # type: ignore[arg-type]
        sizes = [self.job.train.batch_size] * len(grouping)
        return self._laid_out(grouping, sizes, sync, PipelineConfig("hetpipe", Nm, 1))

    def all_reduce(self, proportional: bool = False, overlapped: bool = False) -> Job | None:
        """Every device has the whole model, and accumulates over micro-batches if it must.

        `overlapped` hides the all-reduce behind the next minibatch. Horovod hides it behind the
        backward pass alone, so its speed lies between the two.
        """
        devices, size = self.topology.devices, self.job.train.batch_size
        weights = [self.speed(each) if proportional else 1 for each in devices]
        sizes = [max(1, round(size * len(devices) * each / sum(weights))) for each in weights]
        for pieces in (1, 2, 4, 8):
            pipeline = PipelineConfig("2bw" if overlapped else "1f1b", 1, pieces)
            sync, grouping = SyncConfig("bsp", servers=0), tuple((each,) for each in devices)
            if job := self._laid_out(grouping, sizes, sync, pipeline):
                return job
        return None

    def _laid_out(
        self, grouping: Grouping, sizes: Sequence[int], sync: SyncConfig, pipeline: PipelineConfig
    ) -> Job | None:
        deepest = WorkerConfig(("cpu",) * max(map(len, grouping)))
        job = replace(self.job, sync=sync, pipeline=pipeline, worker=(deepest,))
        workload, topology = StageWorkload.of(job), self.topology

        @cache
        def worker(group: DeviceGroup, size: int) -> WorkerConfig | None:
            orders = dict.fromkeys(islice(permutations(group), _MOST_ORDERS))
            models = (PipelineCostModel(topology, order, workload, size) for order in orders)
            best = min(models, key=PipelineCostModel.slowest)
            if (cuts := best.cuts()) is None:
                return None
            devices = tuple(topology.costs_of(each).kind.device for each in best.placements)
            return on_placements(WorkerConfig(devices, cuts=cuts, batch_size=size), best.placements)

        workers = tuple(filter(None, map(worker, grouping, sizes)))
        hardware = {kind.name: kind.hardware for kind in self.cluster.kind if kind.hardware}
        job = replace(job, worker=workers, plan=PlanConfig(hardware=hardware))
        return job if len(workers) == len(grouping) else None
