"""The paper's layouts as job files. A letter names one of the four hosts, and its GPUs."""

from functools import cache
from itertools import permutations
from pathlib import Path

from msgspec.structs import replace

from hetps._api.prepare import load
from hetps._cluster.demand import Demand
from hetps._cluster.pipeline import Pipeline
from hetps._cluster.seating import on_seats
from hetps._cluster.site import Site
from hetps._job import file as job_file
from hetps._job.spec import Plan, Worker

ALLOCATIONS = {
    "NP": ["VVVV", "RRRR", "GGGG", "QQQQ"],
    "ED": ["VRGQ"] * 4,
    "ED-local": ["VRGQ"] * 4,
    "HD": ["VVQQ", "VVQQ", "RRGG", "RRGG"],
}


class Jobs:
    def __init__(self, model, cluster):
        self.path, self.cluster = Path(__file__).with_name(f"{model}.toml"), cluster
        self.anatomy = load(job_file.load(self.path), timing_only=True)[1].anatomy
        self._site = Site(cluster, self.anatomy)
        firsts = {seat.host: seat for seat in reversed(self._site.devices)}
        self._seats = dict(zip("VRGQ", (firsts[host.name] for host in cluster.host), strict=True))

    def hetpipe(self, teams, Nm, local=False):
        """With a server on each host that is used. None if a device's memory is too small."""
        job = self._laid_out(teams, [f"pipeline.Nm={Nm}"])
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

    def _laid_out(self, teams, settings):
        job = job_file.load(self.path, settings)
        demand, size = Demand.of(job), job.train.batch_size

        @cache
        def worker(team):
            orders = dict.fromkeys(permutations(self._seats[letter] for letter in team))
            pipelines = (Pipeline(self._site, order, demand, size) for order in orders)
            best = min(pipelines, key=Pipeline.slowest)
            if (cuts := best.cuts()) is None:
                return None
            devices = tuple(self._site.kinds[seat.kind].device for seat in best.seats)
            return on_seats(Worker(devices, cuts=cuts, batch_size=size), best.seats)

        if None in (workers := tuple(map(worker, teams))):
            return None
        hardware = {kind.name: kind.hardware for kind in self.cluster.kind if kind.hardware}
        return replace(job, worker=workers, plan=Plan(hardware=hardware))
