"""Eight emulated devices with speeds 1:1:2:2:3:3:4:4: planned jobs against synchronous ones.

python benchmarks/unequal.py       (about seven minutes)

All have 1,280 samples in a round, of an MLP with 1.9 million weights. The devices' summed speed is
that of each training alone on whole rounds. Under `bsp` the batch sizes do not change the numbers,
so a job reaches any accuracy sooner by the ratio of the speeds.
"""

import csv
import statistics
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path

from tables import heading, row

from hetps._study.results import steady_speed
from hetps._train import job_file

SPEEDS, UNIT, ROUNDS = (1, 2, 3, 4), 64, 2
SLOWEST = 96  # So that all eight together take less than one core.
JOB = """
model.sizes = [784, 512, 512, 512, 512, 512, 512, 256, 10]
data = { name = "synthetic", shape = [784], samples = 1000000 }
train = { steps = 12, emulation = "modelled" }
optimizer.lr = 0.001
"""
scratch, numbers = tempfile.TemporaryDirectory(), count()


def hetps(*words):
    command = [sys.executable, "-m", "hetps", *map(str, words)]
    subprocess.run(command, cwd=scratch.name, check=True, stdout=subprocess.DEVNULL)


def written(sync, batches, speeds=SPEEDS, copies=2):
    workers = (
        f'[[worker]]\ndevices = ["cpu"]\ncount = {copies}\nslowdown = {SLOWEST / speed}\n'
        f"batch_size = {batch}\n"
        for speed, batch in zip(speeds, batches, strict=True)
    )
    path = Path(scratch.name, f"{next(numbers)}.toml")
    path.write_text(f"{JOB}sync = {{ {sync} }}\n{''.join(workers)}")
    return path


def speed_of(job, *words):
    hetps("train", job, "--out", out := Path(scratch.name, f"run{next(numbers)}"), *words)
    rows = [*csv.DictReader((out / "metrics.csv").read_text().splitlines())]
    return steady_speed(rows, job_file.load(out / "job.toml"))


equal = [UNIT * sum(SPEEDS) // 4] * 4
jobs = {
    "bsp, equal batches": written('mode = "bsp"', equal),
    "bsp, proportional batches": written('mode = "bsp"', [UNIT * speed for speed in SPEEDS]),
    "bsp, planned": "bsp.toml",
    "diloco, planned": "diloco.toml",
}
hetps("profile", jobs["bsp, equal batches"], "--out=cluster.toml")
for mode, more in (("bsp", ""), ("diloco", ", wave = 4")):
    job = written(f'mode = "{mode}"{more}', equal)
    hetps("plan", job, "--cluster=cluster.toml", f"--out={mode}.toml")
alone = (written('mode = "bsp"', [2 * sum(equal)], [speed], 1) for speed in SPEEDS)
total = 2 * sum(speed_of(job, "--set=train.steps=3") for job in alone)
print(f"alone on whole rounds, the devices sum to {total:,.0f} samples/s (emulated)")
heading("job", "samples/s", "of the summed speed")
turns = [[*map(speed_of, jobs.values())] for _ in range(ROUNDS)]
for name, speeds in zip(jobs, zip(*turns, strict=True), strict=True):
    middle = statistics.median(speeds)
    row(name, f"{middle:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})", f"{middle / total:.0%}")
