"""HetPipe's four studies. Each prints its table, and leaves its jobs, runs and plot in --out.

python benchmarks/hetpipe/run.py             all of them, simulated; it resumes where it stopped
python benchmarks/hetpipe/run.py --cluster mine.toml --launcher "mpirun --hostfile {hosts}"
"""

import argparse
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from msgspec.structs import replace

from hetps._core.units import Flops, Rate
from hetps._costmodel.device import HOST_BANDWIDTH
from hetps._formats import cluster_file, toml
from hetps._planner.launching import host_file
from hetps._planner.plan import Constraints, plan
from hetps._report.comparison import table
from hetps._sweep.results import SweepResults
from hetps._sweep.sweep import Sweep
from hetps._train import job_file
from hetps._train.folder import RunFolder
from hetps._train.simulate import prepare_simulation, simulate

import figures
from jobs import ALLOCATIONS, Jobs

MODELS = {"VGG-19": "vgg19", "ResNet-152": "resnet152"}
IN_FLIGHT = range(1, 8)
NOISE = 0.1  # Without any, equal workers would never drift apart, and D would have little to do.
RATES = "0.025,0.05,0.1,0.2,0.4"
TARGET = 0.78


def hetps(*words, launcher=(), copies=1):
    """Copies of a sweep share its runs among them."""
    command = [*launcher, sys.executable, "-m", "hetps", *map(str, words)]
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if copies > 1 else {})
    started = [
        subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) for _ in range(copies)
    ]
    if sum(abs(process.wait()) for process in started):
        sys.exit(f"this failed: {shlex.join(command)}")


def written(name, job):
    """The job's file, and on a real cluster the command that starts its ranks."""
    path = args.out / f"{name}.toml"
    path.write_text(toml.dumps(toml.without_defaults(job)))
    path.with_suffix(".hosts").write_text(host_file(job))
    return path, (args.launcher or "").replace(
        "{hosts}", shlex.quote(str(path.with_suffix(".hosts")))
    )


def run(name, job):
    summary = (out := args.out / name) / "summary.json"
    if not summary.exists():
        shutil.rmtree(out, ignore_errors=True)
        path, launcher = written(name, job)
        if launcher:
            hetps(
                "train", path, "--out", out, launcher=[*shlex.split(launcher), "-n", str(job.ranks)]
            )
        else:
            simulate(
                prepare_simulation(job_file.load(path), cluster, timing_only=True), RunFolder(out)
            )
    return json.loads(summary.read_text())


def by_nm(jobs, workers, local=False):
    """For each Nm that fits in memory."""
    name = "-".join([jobs.path.stem, *workers, *["local"] * local])
    fitting = {Nm: job for Nm in IN_FLIGHT if (job := jobs.hetpipe(workers, Nm, local))}
    return {Nm: run(f"{name}-Nm{Nm}", job) for Nm, job in fitting.items()}


def best(runs):
    """The speed, and the least Nm that comes within a percent of it."""
    top = max((each["samples_per_second"] for each in runs.values()), default=0)
    good = ((each["samples_per_second"], Nm) for Nm, each in runs.items())
    return next((pair for pair in good if pair[0] >= 0.99 * top), (0, "none fits"))


def baselines(jobs, letters):
    for label, overlapped in (("all-reduce", False), ("all-reduce, overlapped", True)):
        name = f"{jobs.path.stem}-{letters}-all-reduce" + "-overlapped" * overlapped
        job = jobs.all_reduce(letters, overlapped)
        yield (
            label,
            run(name, replace(job, train=replace(job.train, steps=16)))["samples_per_second"]
            if job
            else 0,
        )


def show(title, heading, *rows):
    lines = (
        "| " + " | ".join(map(str, row)) + " |" for row in (heading, ["---"] * len(heading), *rows)
    )
    print(f"\n{title} ({timing})\n", *lines, sep="\n", flush=True)


def one_worker():
    workers = ("VVVV", "RRRR", "GGGG", "QQQQ", "VRGQ", "VVQQ", "RRGG")
    results = {
        m: {gpus: by_nm(jobs, [gpus], local=True) for gpus in workers} for m, jobs in models.items()
    }

    def cell(runs):
        (speed, Nm), first = best(runs), runs.get(1, {}).get("samples_per_second", math.nan)
        return f"{first:.0f}, and {speed:.0f} at Nm = {Nm}; {max(runs, default=0)} fit"

    rows = ([gpus, *(cell(each[gpus]) for each in results.values())] for gpus in workers)
    show("One virtual worker: images/s at Nm = 1, and at its best", ["GPUs", *models], *rows)
    figures.against_nm(results, args.out / "one-worker.svg", timing)


def allocation():
    speeds, notes = {}, {}
    for model, jobs in models.items():
        speeds[model] = dict(baselines(jobs, "VRGQ"))
        for name, workers in ALLOCATIONS.items():
            speeds[model][name], Nm = best(by_nm(jobs, workers, local=name == "ED-local"))
            notes[model, name] = f", Nm = {Nm}"
        for name, mode in (("hetps plan, bsp", "bsp"), ("hetps plan, wsp", "wsp")):
            job = job_file.load(
                jobs.path, [f"sync.mode={mode}", *["train.steps=16"] * (mode == "bsp")]
            )
            # The synchronous plan gets the round of the all-reduce, and the other that of HetPipe.
            planned = plan(job, cluster, Constraints(samples=512 if mode == "bsp" else 128)).job
            speeds[model][name] = run(f"{jobs.path.stem}-{mode}", planned)["samples_per_second"]

    def cell(model, name):
        speed, baseline = speeds[model][name], speeds[model]["all-reduce"]
        return f"{speed:.0f} ({speed / baseline:.2f}x){notes.get((model, name), '')}"

    rows = ([name, *(cell(model, name) for model in models)] for name in speeds[model])
    show("16 GPUs: images/s", ["method", *models], *rows)
    figures.allocations(speeds, args.out / "allocation.svg", timing)


def growth():
    steps = {"V": ["VVVV"], "VR": ["VR"] * 4, "VRQ": ["VRQ"] * 4, "VRGQ": ["VRGQ"] * 4}
    speeds = {model: {} for model in models}
    for model, jobs in models.items():
        for letters, workers in steps.items():
            found = [*baselines(jobs, letters), ("ED-local", best(by_nm(jobs, workers, True))[0])]
            for method, speed in found:
                speeds[model].setdefault(method, {})[f"{4 * len(letters)} {letters}"] = speed
    rows = [
        [model, method, *(f"{speed:.0f}" for speed in series.values())]
        for model, methods in speeds.items()
        for method, series in methods.items()
    ]
    show("Adding GPUs: images/s", ["model", "method", *speeds[model]["ED-local"]], *rows)
    figures.growth(speeds, args.out / "growth.svg", timing)


def scaled_down(small):
    """The testbed on which the small model's passes and pushes take as long as VGG-19's."""
    pairs = [each.profile.columns for each in (small, models["VGG-19"])]
    work, size = (pairs[0][key].sum() / pairs[1][key].sum() for key in ("operations", "weights"))

    def slower(link):
        return replace(link, bandwidth=Rate(link.bandwidth * size))

    kinds = (
        replace(k, flops=Flops(k.flops * work), memory_bandwidth=Rate(k.memory_bandwidth * size))
        for k in cluster.kind
    )
    hosts = (
        replace(
            h,
            inside=slower(h.inside),
            network=slower(h.network),
            memory_bandwidth=Rate(HOST_BANDWIDTH * size),
        )
        for h in cluster.host
    )
    return replace(cluster, noise=NOISE, kind=tuple(kinds), host=tuple(hosts))


def convergence():
    small, how = Jobs("small", cluster), []
    if not args.launcher:
        small, how = Jobs("small", scaled_down(small)), ["--cluster", args.out / "scaled.toml"]
        how[1].write_text(toml.dumps(small.cluster))
    wsp = small.hetpipe(ALLOCATIONS["ED-local"], 4, local=True)
    methods = {"all-reduce": small.all_reduce("VRGQ")}
    methods |= {f"D = {D}": replace(wsp, sync=replace(wsp.sync, D=D)) for D in (0, 4, 32)}
    groups = {}
    for label, job in methods.items():
        path, launcher = written("small-" + label.replace(" = ", ""), job)
        every = f"train.eval_every={8192 // (32 * len(job.workers))}"

        def sweep(rates, seeds, path=path, launcher=launcher, every=every):
            words = ("--set", every, "--vary", f"optimizer.lr={rates}", "--seeds", seeds)
            words += ("--target", TARGET)
            hetps(
                "sweep",
                path,
                *words,
                "--out",
                path.with_suffix(""),
                *(how or ["--launcher", launcher]),
                copies=min(4, os.cpu_count() or 1) if how else 1,
            )
            return SweepResults(Sweep.open(path.with_suffix(""))).groups

        def rank(group):
            (trial,) = group.trials
            return trial.seconds_to_target or math.inf, -(trial.test_accuracy or 0)

        rate = min(sweep(RATES, 1), key=rank).label.rpartition(" ")[2]
        groups[label] = sweep(rate, 3)[0]._replace(label=f"{label}, lr = {rate}")
    show(
        "Convergence of the scaled-down model, over three seeds", *table([*groups.values()], TARGET)
    )
    trials = {label: group.trials for label, group in groups.items()}
    figures.convergence(trials, TARGET, args.out / "convergence.svg", timing)


STUDIES = {
    each.__name__.replace("_", "-"): each for each in (one_worker, allocation, growth, convergence)
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--only", choices=STUDIES, action="append")
parser.add_argument("--cluster", type=Path, default=Path(__file__).with_name("testbed.toml"))
parser.add_argument("--launcher", help="run for real; {hosts} stands for each job's host file")
parser.add_argument("--out", type=Path, default=Path("runs/hetpipe"))
args = parser.parse_args()

cluster, timing = cluster_file.load(args.cluster), "measured" if args.launcher else "simulated"
if len(cluster.host) != 4 or any(
    len({*h.devices}) != 1 or len(h.devices) < 4 for h in cluster.host
):
    parser.error("the studies need four hosts, each with four devices of one kind")
models = {title: Jobs(stem, cluster) for title, stem in MODELS.items()}
args.out.mkdir(parents=True, exist_ok=True)
stamp = args.out / "terms.txt"
terms = repr([timing, cluster, *(j.path.read_text() for j in models.values())])
if stamp.exists() and stamp.read_text() != terms:
    parser.error(f"{args.out} holds runs on other terms; name another folder with --out")
stamp.write_text(terms)
for name in args.only or STUDIES:
    STUDIES[name]()
