"""Starts a job's ranks, and starts them again after a crash, on the hosts that are left."""

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from hetps._cli import options
from hetps._core.errors import HetpsError, InputError, count, listed
from hetps._core.log import logger
from hetps._formats import toml
from hetps._formats.job import Job
from hetps._launch import hosts
from hetps._launch.launcher import Exit, supervise
from hetps._planner.replanning import own_cluster, without_hosts
from hetps._train import job_file
from hetps._train.folder import RunFolder, read_summary

_MARK = "# Written by `hetps train --restarts`, for the hosts that were left.\n"


def launch(job: Job, args: argparse.Namespace, out: Path) -> int:
    """Returns the exit status of the last attempt."""
    names_hosts = _names_hosts(args)
    if names_hosts and not job.hosts:
        raise InputError(f"{hosts.PLACEHOLDER} needs a job that names its hosts; see `hetps plan`.")
    if args.cluster and not (names_hosts and args.restarts):
        raise InputError(
            "--cluster is for --simulate, or for --restarts with {hosts} in --launcher."
        )
    cluster = own_cluster(job, options.cluster(args)) if names_hosts and args.restarts else None
    first, lost = job, list[str]()
    if cluster and out.parent.is_dir():
        options.check_free(_file_beside(out), _MARK)
    source = [*(f"--set={each}" for each in args.set), "--", str(args.job)]
    for restart in range(args.restarts + 1):
        resume = ["--resume"] * bool(restart or args.resume)
        status, signalled, cut_off = _attempt(job, args, out, [*resume, *source])
        if status != 1 or signalled or not cut_off or restart == args.restarts:
            break
        logger.info("restart %d of %d", restart + 1, args.restarts)
        if cluster and (gone := hosts.unreachable(args.launcher, _hosts(job))):
            lost += gone
            try:
                planned = without_hosts(first, cluster, lost)
            except InputError as error:
                raise HetpsError(f"without {listed(lost)}, {error}") from None
            (path := _file_beside(out)).parent.mkdir(parents=True, exist_ok=True)
            options.write(path, _MARK + toml.dumps(toml.without_defaults(planned)))
            logger.info(
                f"the launcher cannot reach {listed(gone)}, so the job is planned again in {path}. "
                f"It had {_layout(job)}; now it has {_layout(planned)}"
            )
            job, source = job_file.load(path), ["--", str(path)]
    return status


def _attempt(job: Job, args: argparse.Namespace, out: Path, words: list[str]) -> Exit:
    folder, words = RunFolder(out), ["train", f"--out={out}", *words]
    earlier = folder.summary_stamp()
    is_hung: Callable[[], bool] = bool
    with ExitStack() as stack:
        launcher = args.launcher
        if _names_hosts(args):
            launcher = stack.enter_context(hosts.launcher_for(args.launcher, job.hosts or ()))
            watch = hosts.LauncherWatch(folder.is_locked, args.launcher, _hosts(job))
            is_hung = watch.is_hung if args.restarts else bool
        ending = supervise(job.ranks, words, launcher, None, is_hung, folder.is_locked)
    # Ranks on other hosts cannot tell the supervisor that they ended in order.
    summary = read_summary(out) if folder.summary_stamp() != earlier else None
    if summary and summary["stopped"] in ("interrupted", "diverged"):
        return ending._replace(cut_off=False)
    if ending.cut_off:
        folder.tidy_if_free()
    return ending


def _names_hosts(args: argparse.Namespace) -> bool:
    return any(hosts.PLACEHOLDER in word for word in args.launcher or ())


def _hosts(job: Job) -> list[str]:
    return [*dict.fromkeys(job.hosts or ())]


def _file_beside(out: Path) -> Path:
    return Path(f"{out}-replanned.toml")


def _layout(job: Job) -> str:
    workers = (f"{each.ranks} x {each.batch_size}" for each in job.workers)
    where = listed(_hosts(job))
    return (
        f"{count(len(job.workers), 'worker')} (devices x batch size: {listed([*workers])}) and "
        f"{count(job.sync.servers or 0, 'server')} on {where}"
    )
