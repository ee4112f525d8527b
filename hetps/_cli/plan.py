"""Write the best job file for a cluster's devices."""

import argparse
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from hetps._cli import describe, options, values
from hetps._core.errors import InputError, count, listed, suggest
from hetps._core.units import Bytes
from hetps._formats import toml
from hetps._launch import slurm
from hetps._launch.hosts import host_file
from hetps._pipeline.registry import SCHEDULES
from hetps._planner import launching
from hetps._planner.candidate import Candidate
from hetps._planner.groupings import devices_of
from hetps._planner.modes import USUAL_MODES, ModeEstimate, compare_modes
from hetps._planner.plan import ORIGINS, Constraints, SearchResult, plan
from hetps._sync.modes import MODES
from hetps._sync.strategy import strategy_of
from hetps._train import job_file

_MARK = "# Written by `hetps plan`, which replaces this file if it still has this line.\n"
_RANKING = (
    "the plan and its runners-up (a percent or two does not pay for more staleness or ranks):"
)
_FRONTIER = "the frontier of time against the fullest device's memory (--memory moves along it):"
_MOST_ROWS = 32


def _some_of(choices: Iterable[str]) -> Callable[[str], list[str]]:
    known = {choice.lower(): choice for choice in choices}

    def parse(text: str) -> list[str]:
        words = [word.strip().lower() for word in text.split(",")]
        for word in (word for word in words if word not in known):
            advice = suggest(word, known.values())
            raise argparse.ArgumentTypeError(f"there is no {word!r}. {advice}")
        return [known[word] for word in words]

    return parse


def add(parser: options.Parser) -> None:
    options.add_job(parser)
    options.add_cluster(parser)
    parser.option("--out", "FILE", Path, "(default: JOB-planned.toml)")
    samples = "the sum of the workers' batch sizes (default: as many per device as the job has)"
    parser.option("--round", "SAMPLES", values.whole_number(1), samples)
    among = "choose among these (default: the job's own, and those without local staleness)"
    parser.option("--schedule", "A,B", _some_of(SCHEDULES), among, default=())
    among = f"choose among these (default: {','.join(ORIGINS)})"
    parser.option("--grouping", "A,B", _some_of(ORIGINS), among, default=ORIGINS)
    among = f"choose among these by their time to a target; auto is {','.join(USUAL_MODES)}"
    parser.option("--mode", "A,B", _some_of([*MODES, "auto"]), f"{among} (default: the job's own)")
    trials = "with --mode: simulate each for this many rounds, to tune it and see how it learns"
    parser.option("--trials", "ROUNDS", values.whole_number(10), trials, default=0)
    parser.option("--memory", "SIZE", values.size, "use at most this much of any device")
    for name, suffix, what in (
        ("--emit-sbatch", ".sbatch", "a Slurm script that asks for the plan's hosts"),
        ("--emit-hostfile", ".hosts", "a host file for mpirun"),
    ):
        also = f"also write {what} (default: beside the job, as {suffix})"
        parser.option(name, "FILE", str, also, nargs="?", const="")


def run(args: argparse.Namespace) -> int:
    job, cluster = job_file.load(args.job, args.set), options.cluster(args)
    out = args.out or args.job.with_name(f"{args.job.stem}-planned.toml")
    script, hosts = (
        None if name is None else Path(name or out.with_suffix(suffix))
        for name, suffix in ((args.emit_sbatch, ".sbatch"), (args.emit_hostfile, ".hosts"))
    )
    if len({out, script or 1, hosts or 2}) < 3:
        raise InputError("--out, --emit-sbatch and --emit-hostfile must name different files.")
    options.check_free(out, _MARK)
    for path, option in ((script, "--emit-sbatch"), (hosts, "--emit-hostfile")):
        if path:
            options.check_free(path, slurm.MARK, option)
    if not cluster:
        print("note: without --cluster, the job's own devices are taken to have typical speeds")
    elif assumed := [host.name for host in cluster.host if host.assumed]:
        print(f"note: the link inside {listed(assumed)} is assumed, not measured")
    memory = None if args.memory is None else Bytes(max(1, args.memory))
    constraints = Constraints(args.round, args.schedule, args.grouping, memory)
    asked = args.mode or ["auto"] * bool(args.trials)
    modes = [name for each in asked for name in (USUAL_MODES if each == "auto" else [each])]
    estimates = compare_modes(job, cluster, constraints, modes, args.trials) if modes else []
    found = estimates[0].found if estimates else plan(job, cluster, constraints)
    wrote = [options.write(out, _MARK + toml.dumps(toml.without_defaults(found.job)))]
    try:
        if hosts:
            wrote.append(options.write(hosts, f"{slurm.MARK}\n{host_file(found.job.hosts or ())}"))
        if script:
            wrote.append(options.write(script, launching.sbatch(found, out, args.cluster)))
    finally:
        tables = _comparison(_RANKING, found.ranking), _comparison(_FRONTIER, found.frontier)
        chosen = [_modes(estimates, args.trials)] if estimates else []
        parts = *chosen, _verdict(found), _devices(found), *tables, wrote
        print(*map("\n".join, parts), sep="\n\n", flush=True)
    return 0


def _modes(estimates: list[ModeEstimate], trials: int) -> list[str]:
    def row(each: ModeEstimate) -> tuple[object, ...]:
        job, speed = each.found.job, f"{each.found.ranking[0].speed:,.1f}"
        slower = estimates[0].progress / each.progress if each.progress else math.inf
        return job.sync.mode, job.optimizer.lr or "-", speed, f"{each.samples:.2f}", f"{slower:.2f}"

    basis = f"from simulated trials of {count(trials, 'round')}" if trials else "assumed"
    heads = ("mode", "learning rate", "samples/s", "samples needed", "time to a target")
    title = f"the modes, relative to the best (the samples needed are {basis}):"
    return [title, *describe.table([heads, *map(row, estimates)])]


def _workers(candidate: Candidate) -> str:
    depths = Counter(len(fit.placements) for fit in candidate.fits)
    split = any(placement.helpers for group in candidate.grouping for placement in group)
    return " + ".join(f"{n} x {depth}" for depth, n in sorted(depths.items())) + ", split" * split


def _label(candidate: Candidate) -> str:
    return "simulated" if candidate.simulated else "by formula"


def _verdict(found: SearchResult) -> Iterator[str]:
    best, job = found.ranking[0], found.job
    used = Counter(devices_of(best.grouping))
    yield (
        f"plan: {count(len(best.fits), 'worker')} on {used.total()} of "
        f"{count(len(found.topology.devices), 'device')}, grouped by {best.name}; "
        f"{count(sum(fit.batch_size for fit in best.fits), 'sample')} a round"
    )
    staleness = describe.staleness(strategy_of(job).rule)
    yield f"mode {job.sync.mode}, schedule {best.settings}; {staleness}"
    if hosts := best.servers.hosts:
        local = "each with the layers that run on its host"
        sharding = local if best.servers.local else "evenly sharded"
        where = f"{count(len(hosts), 'server')} on {listed(list(dict.fromkeys(hosts)))}"
        yield where + f", {sharding}" * (len(hosts) > 1)
    if idle := Counter(each.kind for each in (Counter(found.topology.devices) - used).elements()):
        kinds = listed([f"{number} x {kind}" for kind, number in idle.items()])
        yield f"left out, since they would not speed it up: {kinds}"
    yield f"predicted speed: {best.speed:,.1f} samples/s ({_label(best)})"
    yield f"bottleneck: {best.estimate.limit}"


def _devices(found: SearchResult) -> Iterator[str]:
    best, rows = found.ranking[0], []
    for number, fit in enumerate(best.fits):
        parts = list(zip(fit.pipeline.stage_of, fit.pipeline.layers(fit.cuts), strict=True))
        for stage, seconds in enumerate(fit.pipeline.by_stage(fit.computing)):
            devices = fit.placements[stage].members
            hosts = "+".join(dict.fromkeys(each.host for each in devices))
            kinds = "+".join(each.kind or "" for each in devices)
            layers = ", ".join(f"{own[0]}-{own[-1]}" for home, own in parts if home == stage)
            busy = f"{min(seconds / best.estimate.seconds, 1):.0%}"
            room = found.topology.costs_of(devices[0]).kind.memory
            memory = f"{Bytes(fit.needs[stage])}" + f" of {room}" * bool(room)
            rows.append((number, stage, hosts, kinds, fit.batch_size, layers, busy, memory))
    heads = ("worker", "stage", "host", "kind", "batch", "layers", "busy", "memory")
    yield from describe.table([heads, *rows[:_MOST_ROWS]])
    if len(rows) > _MOST_ROWS:
        yield f"and {len(rows) - _MOST_ROWS:,} more; none needs over {Bytes(best.memory)}"


def _comparison(title: str, candidates: list[Candidate]) -> list[str]:
    def row(each: Candidate) -> tuple[str, ...]:
        speed = f"{each.speed:,.1f} ({_label(each)})"
        costs = Bytes(each.memory), f"{1e3 * each.estimate.seconds:,.1f}", speed
        return tuple(map(str, (each.name, _workers(each), each.settings, each.servers, *costs)))

    heads = ("grouping", "workers x stages", "schedule", "servers", "memory", "ms a round")
    return [title, *describe.table([(*heads, "samples/s"), *dict.fromkeys(map(row, candidates))])]
