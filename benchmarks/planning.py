"""How well the planner does, and how long it and the simulator take.

python benchmarks/planning.py speed       planning and timing-only simulation; four minutes
python benchmarks/planning.py gain        the plan against equal cuts and a grid; 25 minutes

Real runs are of emulated devices: CPU ranks that sleep.
"""

import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from itertools import count, product
from pathlib import Path

import tomlkit
from tables import heading, row

ROOT = Path(__file__).resolve().parent.parent
TESTBED = ROOT / "hetps/_study/hetpipe/testbed.toml"
SIZES = [784, *[512] * 7, 10]
LAYERS = 2 * len(SIZES) - 3
BASE = {
    "model": {"sizes": SIZES},
    "data": {"name": "synthetic", "shape": [784], "samples": 10**6, "shuffle": False},
    "optimizer": {"lr": 1e-3},
}
UNEQUAL = [((8, 24, 8, 24), "wsp"), ((6, 12, 18, 36), "bsp"), ((8, 16, 16, 16, 32, 32), "wsp")]
IMAGENET = {"name": "synthetic", "shape": [3, 224, 224], "classes": 1000, "samples": 1_281_167}

scratch = tempfile.TemporaryDirectory()
names = (Path(scratch.name, str(number)) for number in count())


def written(tables):
    (path := next(names).with_suffix(".toml")).write_text(tomlkit.dumps(tables))
    return path


def hetps(*words):
    """Seconds taken."""
    command = [sys.executable, "-m", "hetps", *map(str, words)]
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=600)
    return time.perf_counter() - start


def trained(job, *words):
    hetps("train", job, "--out", out := next(names), *words)
    return out


def steady_speed(folder):
    """After the first quarter, in which a real run touches its buffers for the first time."""
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    first, last = rows[len(rows) // 4 - 1], rows[-1]
    samples, seconds = (float(last[key]) - float(first[key]) for key in ("samples", "seconds"))
    return samples / seconds


def speed_of(job):
    return steady_speed(trained(job))


def on_one_core():
    """An emulated step is a multiple of its CPU time, which a busy sibling core doubles."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def worker(*slowdown, **keys):
    return {"devices": ["cpu"] * len(slowdown), "slowdown": [*slowdown], **keys}


def speed():
    def testbed(devices):
        cluster = tomllib.loads(TESTBED.read_text())
        return written(cluster | {"host": [h | {"count": devices // 16} for h in cluster["host"]]})

    def job(devices, waves, name="resnet", depth=152):
        tables = {"model": {"name": name, "depth": depth}, "data": IMAGENET}
        tables["train"] = {"steps": 4 * waves, "batch_size": 8 if name == "vgg" else 32}
        return written(tables | {"worker": [{"devices": ["cuda"] * 4, "count": devices // 4}]})

    def simulate(devices, *what):
        words = ("--timing-only", "--cluster", testbed(devices), "--out", next(names))
        return hetps("train", job(devices, *what), *words)

    heading("whole command", "seconds")
    for devices in (16, 256):
        seconds = hetps("plan", job(devices, 1), "--cluster", testbed(devices))
        row(f"plan ResNet-152 on {devices} devices", f"{seconds:.1f}")
    for model in (("resnet", 152), ("vgg", 19)):
        row("simulate 200 waves of {}-{} on 16".format(*model), f"{simulate(16, 200, *model):.1f}")
    heading("devices", "seconds for 4 waves", "for 12", "ms a wave and device")
    for devices in (16, 64, 256, 1024):
        # Small clusters run longer, or start-up's noise would hide the difference.
        extra = 8 * max(1, 256 // devices)
        short, long = simulate(devices, 4), simulate(devices, 4 + extra)
        each = (long - short) / extra
        row(devices, f"{short:.1f}", f"{short + 8 * each:.1f}", f"{1e3 * each / devices:.2f}")


def layouts(slowdowns, samples):
    """The grid: ways to group the devices, with cuts and batches in proportion to their speeds."""
    fast = sorted(slowdowns)
    half = len(fast) // 2
    for groups in (
        [[each] for each in fast],
        [fast],
        [fast[:half], fast[half:]],
        [fast[0::2], fast[1::2]],
        [[each] for each in fast[:-1]],
    ):
        total, tables = sum(1 / each for group in groups for each in group), []
        for group in groups:
            own, cuts = sum(1 / each for each in group), [0]
            for n in range(1, len(group)):
                ideal = round((len(SIZES) - 2) * sum(1 / each for each in group[:n]) / own)
                cuts.append(min(max(2 * ideal, cuts[-1] + 2), LAYERS - 1 - 2 * (len(group) - n)))
            tables.append(worker(*group, cuts=cuts[1:], batch_size=round(samples * own / total)))
        yield tables


def gain(clusters=UNEQUAL):
    on_one_core()
    heading(
        *("slowdowns", "mode", "equal", "the plan", "its samples/s", "predicted"),
        *("best of the grid", "plan / equal", "plan / best"),
    )
    for slowdowns, mode in clusters:
        samples, half = 64 * len(slowdowns), len(slowdowns) // 2
        tables = BASE | {"sync": {"mode": mode}, "train": {"steps": 32, "batch_size": samples // 2}}
        cuts = [2 * round((len(SIZES) - 2) * n / half) for n in range(1, half)]
        groups = [worker(*slowdowns[:half], cuts=cuts), worker(*slowdowns[half:], cuts=cuts)]
        equal, cluster, planned = written(tables | {"worker": groups}), next(names), next(names)
        hetps("profile", equal, "--out", cluster)
        hetps("plan", equal, "--cluster", cluster, "--out", planned)
        grid = []
        for workers, deep in product(layouts(slowdowns, samples), (False, True)):
            stages = max(len(each["devices"]) for each in workers)
            pipeline = {"Nm": stages * (1 + deep)}
            if mode == "bsp":
                pipeline = {"microbatches": 1 + deep if stages == 1 else stages * (2 + 2 * deep)}
            grid.append(written(tables | {"worker": workers, "pipeline": pipeline}))
        # The grid's best is timed again, in turns with the others: its first time was the luckiest.
        rivals = (equal, planned, max(grid, key=speed_of))
        turns = [[speed_of(job) for job in rivals] for _ in range(3)]
        plain, ours, best = map(statistics.median, zip(*turns, strict=True))
        found = tomllib.loads(planned.read_text())
        stages = [len(w["devices"]) for w in found["worker"] for _ in range(w.get("count", 1))]
        words = f"stages {stages}, {found['pipeline']['schedule']}"
        speeds = (f"{n:,.0f}" for n in (ours, found["plan"]["samples_per_second"], best))
        row(
            slowdowns,
            mode,
            f"{plain:,.0f}",
            words,
            *speeds,
            f"{ours / plain:.2f}",
            f"{ours / best:.2f}",
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, gain)}
    for name in sys.argv[1:] or parts:
        parts[name]()
