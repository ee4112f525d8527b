"""Plans a job again after some of its hosts have been lost."""

from collections.abc import Collection

from msgspec.structs import replace

from hetps._core.errors import HetpsError, listed
from hetps._costmodel.topology import nominal
from hetps._formats.cluster import Cluster
from hetps._formats.job import Job
from hetps._planner.plan import Constraints, plan


def without_hosts(job: Job, cluster: Cluster | None, lost: Collection[str]) -> Job:
    """The best job on the rest of `cluster`, or of the job's own devices.

    The sync mode, the schedule and the samples in a round stay, so the learning rate still fits.
    """
    whole = cluster or nominal(job)
    hosts = tuple(host for host in whole.host if host.name not in lost)
    if not any(host.devices for host in hosts):
        raise HetpsError(f"without {listed([*lost])} no device is left; go on later with --resume.")
    links = tuple(link for link in whole.link if not {*link.between} & {*lost})
    samples = sum(worker.batch_size or 0 for worker in job.workers)
    constraints = Constraints(samples, [*filter(None, [job.pipeline.schedule])])
    return plan(job, replace(whole, host=hosts, link=links), constraints).job
