"""What a job's ranks are called in messages, tables and traces."""

from hetps._formats.job import Job


def role_names(job: Job) -> list[str]:
    """Each rank's name. Ranks go to the workers' stages in order, and then to the servers."""
    stages = [
        f"worker {number} stage {stage}" + f" device {member}" * (width > 1)
        for number, worker in enumerate(job.workers)
        for stage, width in enumerate(worker.widths)
        for member in range(width)
    ]
    return stages + [f"server {number}" for number in range(job.sync.servers or 0)]
