"""The paper's layouts as job files. A letter names one of the four hosts, and its GPUs."""

from functools import cache
from itertools import permutations
from pathlib import Path

from msgspec.structs import replace

from hetps._costmodel.pipeline import PipelineCostModel
from hetps._costmodel.placement import on_placements
from hetps._costmodel.topology import Topology
from hetps._costmodel.workload import StageWorkload
from hetps._formats.job import PlanConfig, WorkerConfig
from hetps._train import job_file
from hetps._train.prepare import load

ALLOCATIONS = {
    "NP": ["VVVV", "RRRR", "GGGG", "QQQQ"],
    "ED": ["VRGQ"] * 4,
    "ED-local": ["VRGQ"] * 4,
    "HD": ["VVQQ", "VVQQ", "RRGG", "RRGG"],
}


class Jobs:
    """Makes the jobs of one model on a cluster, each with its best order of devices and cuts."""

    def __init__(self, model, cluster):
        self.path, self.cluster = Path(__file__).with_name(f"{model}.toml"), cluster
        self.profile = load(job_file.load(self.path), timing_only=True)[1].profile
        self._topology = Topology(cluster, self.profile)
        firsts = {device.host: device for device in reversed(self._topology.devices)}
        self._devices = dict(zip("VRGQ", (firsts[host.name] for host in cluster.host), strict=True))

    def hetpipe(self, layout, Nm, local=False):
        """With a server on each host that is used. None if a device's memory is too small."""
        job = self._laid_out(layout, [f"pipeline.Nm={Nm}"])
        if job is None:
            return None
        hosts = tuple(dict.fromkeys(host for worker in job.worker for host in worker.hosts))
        sharding = "local" if local else "even"
        return replace(
            job, sync=replace(job.sync, servers=len(hosts), hosts=hosts, sharding=sharding)
        )

    def all_reduce(self, letters, overlapped=False):
        """Every GPU has the whole model, and accumulates over micro-batches if it must.

        `overlapped` hides the all-reduce behind the next minibatch. Horovod hides it behind the
        backward pass alone, so its speed lies between the two.
        """
        schedule = "2bw" if overlapped else "1f1b"
        for pieces in (1, 2, 4, 8):
            settings = [f"pipeline.schedule={schedule}", f"pipeline.microbatches={pieces}"]
            settings += ["sync.pull=eager", 'worker.devices=["cuda"]']
            if job := self._laid_out([each for each in letters for _ in range(4)], settings):
                return job
        return None

    def _laid_out(self, layout, settings):
        job = job_file.load(self.path, settings)
        workload, size = StageWorkload.of(job), job.train.batch_size

        @cache
        def worker(letters):
            orders = dict.fromkeys(permutations(self._devices[letter] for letter in letters))
            pipelines = (
                PipelineCostModel(self._topology, order, workload, size) for order in orders
            )
            best = min(pipelines, key=PipelineCostModel.slowest)
            if (cuts := best.cuts()) is None:
                return None
            devices = tuple(self._topology.kinds[each.kind].device for each in best.placements)
            return on_placements(WorkerConfig(devices, cuts=cuts, batch_size=size), best.placements)

        if None in (workers := tuple(map(worker, layout))):
            return None
        hardware = {kind.name: kind.hardware for kind in self.cluster.kind if kind.hardware}
        return replace(job, worker=workers, plan=PlanConfig(hardware=hardware))
