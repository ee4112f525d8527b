"""Run every combination of some keys' values, and report on the runs together."""

import argparse
import hashlib
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from hetps._cli import describe, options, values
from hetps._comm.transport.channel import meet
from hetps._comm.transport.mpi import MpiTransport
from hetps._comm.transport.world import is_first_rank, join_job, launcher
from hetps._core.errors import HetpsError, InputError, count
from hetps._formats import toml
from hetps._formats.cluster import Cluster
from hetps._formats.job import Job
from hetps._launch import slurm
from hetps._launch.launcher import supervise
from hetps._launch.ranks import START_UP_SECONDS
from hetps._launch.run import train
from hetps._report import render_run
from hetps._sweep import grid
from hetps._sweep.grid import Variant
from hetps._sweep.sweep import Runner, Sweep, SweepManifest
from hetps._train.folder import RunFolder
from hetps._train.prepare import prepare
from hetps._train.run_io import no_display
from hetps._train.simulate import prepare_simulation, simulate


def add(parser: options.Parser) -> None:
    options.add_job(parser, nargs="+")
    vary = "a key as for --set, and its values, such as sync.D=0,4,32"
    parser.option("--vary", "KEY=V1,V2", str, vary, action="append", default=[])
    parser.option("--seeds", "N", values.whole_number(1), "run each with N seeds, from 0")
    target = "report the time to this (default: the job's, or what half of the runs reach)"
    parser.option("--target", "ACCURACY", values.accuracy, target)
    parser.option("--out", "DIR", Path, "new, or one to resume (default: runs/JOB-sweep)")
    options.add_simulation(parser)
    parser.switch("--retry", "run again those that failed")
    starts = "starts each real run, and is given -n (default: mpiexec)"
    parser.option("--launcher", "COMMAND", shlex.split, starts)
    parser.option("--index", "N", values.whole_number(0), "make only run N, from 0")
    parser.switch("--emit-sbatch", "run nothing, and write a Slurm job array into the folder")


def run(args: argparse.Namespace) -> int:
    real = not options.simulates(args)
    if not real and args.launcher:
        raise InputError("--launcher is for real runs; a simulation starts no ranks.")
    on_given_ranks = real and launcher()
    with _given_ranks() if on_given_ranks else nullcontext() as runner:
        if is_first_rank() or not on_given_ranks:
            return _sweep(args, runner)
    return 0


def _sweep(args: argparse.Namespace, runner: Runner | None) -> int:
    cluster = options.cluster(args)
    variants = grid.variants(args.job, args.set, args.vary, args.seeds)
    jobs = [job for _, job in variants if isinstance(job, Job)]
    if args.index is not None and args.index >= len(variants):
        raise InputError(f"--index {args.index}: the runs are 0 to {len(variants) - 1}.")
    _check(args, jobs, cluster)
    text = toml.dumps(toml.without_defaults(cluster)) if cluster else None
    real = not options.simulates(args)
    manifest = SweepManifest(
        how="real" if real else "timing-only" if args.timing_only else "simulated",
        cluster=text and hashlib.sha256(text.encode()).hexdigest(),
        target=args.target or jobs[0].train.target_accuracy,
        points=[point for point, _ in variants],
    )
    folder = args.out or Path("runs", f"{args.job[0].stem}-sweep")
    sweep = Sweep.begin(folder, manifest, variants)
    if args.emit_sbatch:
        print(options.write(folder / "sweep.sbatch", _array(args, folder, variants)))
        return 0
    chosen = range(len(variants)) if args.index is None else [args.index]
    runner = runner or _runner(args, cluster)
    try:
        for number in chosen:
            point, job = variants[number]
            if isinstance(job, Job) and sweep.run(point, job, runner, args.retry):
                summary = sweep.summary(point)
                words = " ".join(f"{key}={value}" for key, value in point.settings.items())
                result = describe.result(summary) if summary else f"FAILED: {sweep.error(point)}"
                print(f"[{number + 1}/{len(variants)}] {words}: {result}", flush=True)
    except KeyboardInterrupt:
        raise HetpsError("interrupted; the same command goes on from here.") from None
    finally:
        _conclude(sweep)
    if all(sweep.error(variants[number].point) for number in chosen):
        raise HetpsError("every run failed; the report says why, and --retry runs them again.")
    return 0


def _check(args: argparse.Namespace, jobs: Sequence[Job], cluster: Cluster | None) -> None:
    """Refuses the sweep at once if every one of its runs would fail on a mistake."""
    given = launcher() if not options.simulates(args) else None
    if given and args.index is None and (others := {job.ranks for job in jobs} - {given.size}):
        raise InputError(
            f"some runs need {count(min(others), 'rank')}, and there are {given.size}. Start the "
            "sweep without a launcher, and it starts each run's own; --launcher says how."
        )
    errors = []
    for job in jobs:
        try:
            if options.simulates(args):
                prepare_simulation(job, cluster, args.timing_only)
            else:
                prepare(job)
            return
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _runner(args: argparse.Namespace, cluster: Cluster | None) -> Runner:
    def launched(job: Job, out: Path) -> None:
        log = Path(f"{out}.log")
        with log.open("wb") as output:
            words = ["train", f"{out.absolute()}.toml", "--out", str(out.absolute())]
            status, signalled, _ = supervise(job.ranks, words, args.launcher, output)
        if status and not signalled:
            text = log.read_text(errors="replace")
            raise HetpsError(text.partition("hetps: ")[2][:4000].strip() or f"see {log}")

    def simulated(job: Job, out: Path) -> None:
        simulate(prepare_simulation(job, cluster, args.timing_only), RunFolder(out))

    return simulated if options.simulates(args) else launched


@contextmanager
def _given_ranks() -> Iterator[Runner | None]:
    """Rank 0 gets a runner. The others join each of its runs, until it leaves."""
    transport = MpiTransport(join_job(), START_UP_SECONDS)

    def another(wanted: bool) -> bool:
        answer = transport.loop.run(meet(transport, wanted, bool))
        transport.loop.run(transport.flush())
        return answer

    def on_all_ranks(job: Job, out: Path) -> None:
        another(True)
        train(lambda: job, RunFolder(out, render=render_run), no_display)

    def not_asked() -> Job:
        raise AssertionError("only rank 0 reads the job")

    while transport.rank and another(False):
        with suppress(HetpsError):  # Rank 0 gets it too.
            train(not_asked, RunFolder(Path()), no_display)
    try:
        yield on_all_ranks
    finally:
        if not transport.rank:
            another(False)


def _conclude(sweep: Sweep) -> None:
    from hetps._report.comparison import table
    from hetps._sweep.results import FILE_NAME, SweepResults  # Matplotlib is slow to import.

    (results := SweepResults(sweep)).write()
    if is_first_rank():
        print(*describe.table(table(results.groups, results.target)), sep="\n")
        print(f"wrote {sweep.folder / FILE_NAME} and {sweep.folder / 'report.html'}", flush=True)


def _array(args: argparse.Namespace, folder: Path, variants: Sequence[Variant]) -> str:
    """A Slurm job array. Each task asks for the largest run's ranks, and starts its own run's."""
    jobs = [job for _, job in variants if isinstance(job, Job)]
    real = not options.simulates(args)
    tasks = max(job.ranks for job in jobs) if real else 1
    requests = [f"--array=0-{len(variants) - 1}", f"--ntasks={tasks}"]
    if real and any(job.uses_gpus for job in jobs):
        # By node: GPUs that are given by task are hidden from the others, which IPC and NCCL need.
        ranks, gpus = map(max, zip(*map(_most_on_a_host, jobs), strict=True))
        requests += [f"--ntasks-per-node={ranks}", f"--gpus-per-node={gpus}"]
    words = [word for word in args.words if word != "--emit-sbatch"]
    command = f'{slurm.command(*words)} --index "$SLURM_ARRAY_TASK_ID"'
    command += ' --launcher "srun${HETPS_MPI:+ --mpi=$HETPS_MPI}"' * (real and not args.launcher)
    return slurm.script(folder.name, requests, [f"cd {shlex.quote(str(Path.cwd()))}", command])


def _most_on_a_host(job: Job) -> tuple[int, int]:
    """The most ranks and the most GPUs on one host. A job that names no hosts has one."""
    hosts = job.hosts or [""] * job.ranks
    devices = [name for worker in job.workers for name in worker.each("devices")]
    devices += [job.sync.device] * (job.sync.servers or 0)
    gpus = Counter(h for h, name in zip(hosts, devices, strict=True) if not name.endswith("cpu"))
    return max(Counter(hosts).values()), max(gpus.values(), default=0)
