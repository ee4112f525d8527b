"""The simulator's predictions against real runs on test hosts (emulated). It needs root.

python benchmarks/simulator.py [development] [held-out] [--emulation measured] [--out DIR]

The simulator was developed on the first set of jobs. The second is drawn at random, and is only for
judging it. Each set takes about four minutes. Runs and profiles that --out has are not made again.
"""

import argparse
import csv
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import tomlkit
from tables import heading, row

from hetps._formats import cluster_file
from hetps._study.results import steady_speed
from hetps._train import job_file
from hetps._train.folder import RunFolder
from hetps._train.simulate import prepare_simulation, simulate

TESTHOSTS = Path(__file__).resolve().parent.parent / "tools/testhosts"
STEPS, HELD_OUT_SEED = 24, 1


def worker(*slowdown, **keys):
    return {"devices": ["cpu"] * len(slowdown), "slowdown": [*slowdown], **keys}


def case(workers, sync=None, width=512, batch=128, **pipeline):
    return {
        "model": {"sizes": [784, *[width] * 7, 10]},
        "data": {"name": "synthetic", "shape": [784], "samples": 10**6, "shuffle": False},
        "optimizer": {"lr": 1e-3},
        "train": {"steps": STEPS, "batch_size": batch},
        "sync": sync or {},
        "pipeline": pipeline,
        "worker": workers,
    }


DEVELOPMENT = {
    "-H2 -p2 -r1gbit": [
        case([worker(8, 16, 24, cuts=[8, 12])], Nm=3),
        case([worker(8, 16, 24, 16)], schedule="1f1b"),
        case([worker(8, 24), worker(16, 16)], schedule="2bw"),
        case([worker(8), worker(16), worker(24)], {"mode": "asp"}),
    ],
    "-H4 -p1 -r400mbit,1gbit,1gbit,100mbit": [
        case([worker(16, 8, 16, 24)], schedule="gpipe"),
        case([worker(8, 8, 16, 24)], schedule="pipedream"),
        case([worker(24, 16, 16, 8)], schedule="zero-bubble"),
        case([worker(8, 16), worker(24)], {"D": 1}, Nm=4),
    ],
    "-H2 -p3 -r2gbit": [
        case([worker(8, 24), worker(16, 16)], {"servers": 2}),
        case([worker(16, 24)] * 3, {"mode": "bsp"}),
        case([worker(8, 16, 24)] * 2, schedule="interleaved"),
        case([worker(8, 16, 24), worker(16, 24)], {"mode": "ssp", "D": 2}),
    ],
}


def held_out():
    """Each of twelve methods on a random layout, model and network."""
    draw = random.Random(HELD_OUT_SEED)
    methods = [
        ({"mode": "wsp"}, {"Nm": 4}),
        ({"mode": "wsp", "D": 2, "servers": 2}, {"Nm": 2}),
        ({"mode": "wsp", "wave": 6, "compress": "bfloat16"}, {"Nm": 3}),
        ({"mode": "ssp", "D": 1, "pull": "lazy"}, {}),
        ({"mode": "asp"}, {}),
        ({"mode": "diloco", "wave": 6}, {}),
        ({"mode": "diloco", "wave": 3, "D": 1, "compress": "int8"}, {}),
        ({"mode": "groups"}, {}),
        ({"mode": "bsp", "servers": 1}, {"schedule": "gpipe"}),
        ({"mode": "bsp"}, {"schedule": "1f1b"}),
        ({"mode": "bsp"}, {"schedule": "2bw"}),
        ({"mode": "bsp"}, {"schedule": "zero-bubble"}),
    ]
    draw.shuffle(methods)
    cases = {}
    for hosts, each in ((3, 2), (5, 1), (2, 2), (6, 1)):
        rates = ",".join(draw.choice(["300mbit", "600mbit", "1500mbit"]) for _ in range(hosts))
        for sync, pipeline in (methods.pop() for _ in range(3)):
            left = hosts * each - sync.get("servers", sync["mode"] not in ("bsp", "groups"))
            workers = []
            while left:
                stages = draw.randint(1, min(3, left - (not workers)))
                workers.append(worker(*(draw.choice([12, 20, 30]) for _ in range(stages))))
                left -= stages
            sizes = (draw.choice([320, 384, 448]), draw.choice([96, 160, 256]))
            cases.setdefault(f"-H{hosts} -p{each} -r{rates}", []).append(
                case(workers, sync, *sizes, **pipeline)
            )
    return cases


def on_hosts(network, tables, path, *words):
    """Runs a command on the job, whose ranks take the network's places in turn."""
    hosts, each = (int(word[2:]) for word in network.split()[:2])
    free = (f"host{1 + rank // each}" for rank in range(hosts * each))
    workers = [own | {"hosts": [next(free) for _ in own["devices"]]} for own in tables["worker"]]
    sync = tables["sync"] | ({"hosts": left} if (left := [*free]) else {})
    train = tables["train"] | {"emulation": args.emulation}
    job = path.with_suffix(".job.toml")
    job.write_text(tomlkit.dumps(tables | {"sync": sync, "train": train, "worker": workers}))
    if not path.exists():
        command = [sys.executable, "-m", "hetps", words[0], job, f"--out={path}", *words[1:]]
        launch = [TESTHOSTS, *network.split(), "--"]
        subprocess.run([*launch, *command], check=True, stdout=subprocess.DEVNULL)
    return path


def speed_in(run):
    rows = [*csv.DictReader((run / "metrics.csv").read_text().splitlines())]
    return steady_speed(rows, job_file.load(run / "job.toml"))


def compare(cases, folder):
    folder.mkdir(parents=True, exist_ok=True)
    heading("hosts", "mode, schedule", "stages", "predicted samples/s", "real", "error")
    errors = []
    for number, (network, jobs) in enumerate(cases.items()):
        ranks = int(network.split()[0][2:]) * int(network.split()[1][2:])
        for index, tables in enumerate(jobs):
            # Modelled devices need no profile of their own, so one of the links serves all jobs.
            name = f"{number}-{index * (args.emulation == 'measured')}.cluster"
            survey = tables | {"worker": [worker(16)] * ranks, "sync": {"mode": "bsp"}}
            profile = on_hosts(network, survey | {"pipeline": {}}, folder / name, "profile")
            run = on_hosts(network, tables, folder / f"{number}-{index}", "train")
            job = job_file.load(run / "job.toml")
            with tempfile.TemporaryDirectory() as scratch:
                prepared = prepare_simulation(job, cluster_file.load(profile), timing_only=True)
                simulate(prepared, RunFolder(out := Path(scratch, "run")))
                predicted, real = speed_in(out), speed_in(run)
            errors.append(error := predicted / real - 1)
            method = f"{job.sync.mode}, {job.pipeline.schedule}"
            method += f", {job.sync.compress}" * (job.sync.compress != "none")
            stages = " + ".join(str(each.stages) for each in job.workers)
            row(
                f"`{network}`", method, stages, f"{predicted:,.0f}", f"{real:,.0f}", f"{error:+.1%}"
            )
    sizes = [*map(abs, errors)]
    print(f"\nmedian error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sets", nargs="*", default=["held-out"])
parser.add_argument("--emulation", choices=["modelled", "measured"], default="modelled")
parser.add_argument("--out", type=Path)
args = parser.parse_args()
with tempfile.TemporaryDirectory() as temporary:
    for each in args.sets:
        jobs = {"development": DEVELOPMENT, "held-out": held_out()}[each]
        compare(jobs, (args.out or Path(temporary)) / f"{each}-{args.emulation}")
