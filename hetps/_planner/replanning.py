"""Plans a job again after some of its hosts have been lost."""

from collections import defaultdict
from collections.abc import Collection

from msgspec.structs import replace

from hetps._core.errors import HetpsError, listed
from hetps._costmodel.topology import nominal
from hetps._formats.cluster import Cluster, Host, check_known
from hetps._formats.job import Job
from hetps._planner.plan import Constraints, plan


def own_cluster(job: Job, cluster: Cluster | None) -> Cluster:
    """The hosts and devices that the job uses. A launcher may have been given no others."""
    whole, kinds = cluster or nominal(job), defaultdict(list)
    check_known(job.hosts or (), [host.name for host in whole.host], "the cluster file has no host")
    for worker in job.workers:
        for name, kind in zip(worker.each("hosts"), worker.each("kinds"), strict=True):
            kinds[name].append(kind)

    def used(host: Host) -> Host:
        own = kinds[host.name]
        is_named = all(kind in host.devices for kind in own)
        return replace(host, devices=tuple(own) if is_named else host.devices[: len(own)])

    return whole.of_hosts([used(host) for host in whole.host if host.name in (job.hosts or ())])


def without_hosts(job: Job, cluster: Cluster, lost: Collection[str]) -> Job:
    """The best job on the rest of `cluster`.

    The sync mode, the schedule and the samples in a round stay, so the learning rate still fits.
    """
    hosts = [host for host in cluster.host if host.name not in lost]
    if not any(host.devices for host in hosts):
        raise HetpsError(f"without {listed([*lost])} no device is left; go on later with --resume.")
    samples = sum(worker.batch_size or 0 for worker in job.workers)
    constraints = Constraints(samples, [*filter(None, [job.pipeline.schedule])])
    return plan(job, cluster.of_hosts(hosts), constraints).job
