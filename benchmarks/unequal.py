"""Eight emulated devices with speeds 1:1:2:2:3:3:4:4: a planned job against synchronous ones.

python benchmarks/unequal.py       (about 8 minutes; needs Fashion-MNIST)

All have 640 samples in a round. Each method's learning rate is the one, from the same list, that
reaches the target soonest in a simulation with a seed of its own. Then three seeds run for real.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

from tables import heading, row

SPEEDS, UNIT, TARGET = (1, 2, 3, 4), 32, 0.87
SLOWEST = 24  # So that all eight together take less than one core.
RATES = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032)
JOB = f"""
model.sizes = [784, 256, 128, 10]
data.name = "fashion-mnist"
train = {{ epochs = 10, eval_every = 24, target_accuracy = {TARGET} }}
optimizer = {{ name = "adam", lr_schedule = "linear", warmup_steps = 20 }}
"""
scratch, numbers = tempfile.TemporaryDirectory(), count()


def hetps(*words):
    command = [sys.executable, "-m", "hetps", *map(str, words)]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=scratch.name, env=one_thread, check=True, stdout=subprocess.DEVNULL)


def written(sync, batches, speeds=SPEEDS, copies=2):
    workers = (
        f'[[worker]]\ndevices = ["cpu"]\ncount = {copies}\nslowdown = {SLOWEST / speed}\n'
        f"batch_size = {batch}\n"
        for speed, batch in zip(speeds, batches, strict=True)
    )
    path = Path(scratch.name, f"{next(numbers)}.toml")
    path.write_text(f"{JOB}sync = {{ {sync} }}\n{''.join(workers)}")
    return path


def train(job, *words):
    out = Path(scratch.name, f"run{next(numbers)}")
    hetps("train", job, "--out", out, *words)
    return json.loads((out / "summary.json").read_text())


def best_rate(job, *words):
    def seconds(rate):
        settings = (f"--set=optimizer.lr={rate}", "--set=train.seed=9")
        return train(job, "--simulate", *words, *settings).get("seconds_to_target", math.inf)

    with ThreadPoolExecutor(2) as pool:
        return min(zip(pool.map(seconds, RATES), RATES, strict=True))[1]


def summed_speed(batches):
    """Of the devices, when each trains alone on batches of that size."""
    jobs = (
        written('mode = "bsp"', [b], [speed], 1) for speed, b in zip(SPEEDS, batches, strict=True)
    )
    short = ("--set=train.max_seconds=3", "--set=train.eval_every=1000000")
    return 2 * sum(train(job, *short)["samples_per_second"] for job in jobs)


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


equal, proportional = [UNIT * sum(SPEEDS) // 4] * 4, [UNIT * speed for speed in SPEEDS]
jobs = {
    "bsp, equal batches": written('mode = "bsp"', equal),
    "bsp, proportional batches": written('mode = "bsp"', proportional),
    "bsp, planned": "bsp.toml",
    "wsp with D = 1, planned": "wsp.toml",
}
hetps("profile", stale := written('mode = "wsp", D = 1', equal), "--out=cluster.toml")
for job, planned in ((jobs["bsp, equal batches"], "bsp.toml"), (stale, "wsp.toml")):
    hetps("plan", job, "--cluster=cluster.toml", f"--out={planned}")
    tables = tomllib.loads(Path(scratch.name, planned).read_text())["worker"]
    print(
        planned, [(each.get("count", 1), each["slowdown"], each["batch_size"]) for each in tables]
    )
synchronous = best_rate(jobs["bsp, equal batches"])  # The batches do not change its numbers.
rates = [*[synchronous] * 3, best_rate("wsp.toml", "--cluster=cluster.toml")]
total, on_shares = summed_speed([2 * sum(equal)] * 4), summed_speed(proportional)
runs = {name: [] for name in jobs}
for seed in range(3):
    for (name, job), rate in zip(jobs.items(), rates, strict=True):
        runs[name].append(train(job, f"--set=optimizer.lr={rate}", f"--set=train.seed={seed}"))
        print(
            name,
            runs[name][-1].get("seconds_to_target"),
            runs[name][-1]["samples_per_second"],
            file=sys.stderr,
        )
print(f"alone on whole rounds, the devices sum to {total:,.0f} samples/s (emulated)")
print(f"alone on their shares of a round, to {on_shares:,.0f}")
heading("job", "learning rate", "samples/s", "of the summed speed", f"seconds to {TARGET:.0%}")
for (name, summaries), rate in zip(runs.items(), rates, strict=True):
    speeds = [each["samples_per_second"] for each in summaries]
    times = [each.get("seconds_to_target", math.inf) for each in summaries]
    row(
        name,
        rate,
        spread(speeds, ",.0f"),
        f"{statistics.median(speeds) / total:.0%}",
        spread(times, ".1f"),
    )
