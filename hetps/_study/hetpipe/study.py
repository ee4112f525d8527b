"""Puts HetPipe's studies together, from the protocol and the user's options."""

import tomllib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hetps._core.errors import InputError
from hetps._formats import cluster_file
from hetps._formats.cluster import Cluster
from hetps._formats.job import Job
from hetps._study.hetpipe import testbed
from hetps._study.hetpipe.claims import claims
from hetps._study.hetpipe.convergence import convergence
from hetps._study.hetpipe.layouts import Layouts
from hetps._study.hetpipe.throughput import Throughput
from hetps._study.results import Table
from hetps._study.runner import Runner
from hetps._train import job_file

TITLE = "HetPipe's studies"
PARTS = ("one-worker", "allocation", "growth", "sensitivity", "convergence")


def run(
    runner: Runner, parts: Sequence[str], quick: bool, cluster: Cluster | None, images: Path | None
) -> list[Table]:
    """Without a `cluster`, the paper's is simulated. `images` is a folder such as ImageNet's."""
    if runner.launcher and not cluster:
        raise InputError("--launcher needs --cluster, a file that describes the hosts.")
    if cluster and any(kind.profile for kind in cluster.kind):
        raise InputError(
            "a profile holds for one model, and the studies have several. In the cluster file, "
            "give each kind its flops and memory_bandwidth in place of its profile."
        )
    runner.check_hosts([host.name for host in cluster.host] if cluster else [])
    protocol = tomllib.loads((testbed.FOLDER / "protocol.toml").read_text())
    speed, learning = (protocol[key] for key in ("throughput", "convergence"))
    if quick:
        speed, learning = speed | speed["quick"], learning | learning["quick"]
    paper = cluster_file.load(testbed.FOLDER / "testbed.toml")

    @cache
    def large(title: str) -> Layouts:
        own = speed["models"][title]
        job = job_file.load(testbed.FOLDER / own["job"])
        if images:
            job = _changed(job, data={"train": str(images.absolute())})
        elif runner.launcher:
            job = _changed(job, {"width": speed["real_width"]}, {"name": "fashion-mnist"})
        profile = Layouts(job, paper).topology.profile
        return Layouts(job, cluster or testbed.calibrated(paper, profile, **own["calibration"]))

    def small(title: str) -> Layouts:
        tables = learning["models"][title] | {"worker": [{"devices": ["cpu"]}]}
        job = job_file.parse(tables, Path.cwd())
        if cluster:
            return Layouts(job, cluster)
        like = speed["models"][learning["timed_like"]]["calibration"]
        slowed = testbed.calibrated(paper, Layouts(job, paper).topology.profile, **like)
        return Layouts(job, replace(slowed, noise=learning["noise"]))

    def clock() -> Layouts | None:
        like = large(learning["timed_like"])
        noisy = replace(like.cluster, noise=learning["noise"])
        return None if cluster else Layouts(like.job, noisy)

    def speeds() -> Throughput:
        return Throughput(runner, {title: large(title) for title in speed["run"]}, speed["Nm"])

    work: dict[str, Callable[[], list[Table]]] = {
        "one-worker": lambda: speeds().one_worker(),
        "allocation": lambda: speeds().allocation(),
        "growth": lambda: speeds().growth(),
        "sensitivity": lambda: speeds().sensitivity(quick),
        "convergence": lambda: convergence(
            runner,
            models,
            clock(),
            *(learning[key] for key in ("D", "Nm", "seeds", "samples_per_test")),
        ),
    }
    # Now, so that a lack of PyTorch or of the data shows before the long parts.
    models = {title: small(title) for title in learning["run"] if "convergence" in parts}
    tables = [table for part in parts for table in work[part]()]
    return [claims(tables, runner.timing), *tables]


def _changed(
    job: Job, model: dict[str, Any] | None = None, data: dict[str, Any] | None = None
) -> Job:
    tables = {"model": {"name": job.model.name, "depth": job.model.depth} | (model or {})}
    tables |= {"data": data or {}, "optimizer": {"lr": job.optimizer.lr}}
    sized = {"train": {"batch_size": job.train.batch_size}, "worker": [{"devices": ["cpu"]}]}
    return job_file.parse(tables | sized, Path.cwd())
