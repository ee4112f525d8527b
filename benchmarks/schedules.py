"""What each schedule holds and how long it idles, and what each sync mode makes of stalls.

python benchmarks/schedules.py         real ranks with emulated speeds; about four minutes
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import tomlkit

from hetps._formats import trace

K, M = 4, 8
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble", "zero-bubble-v", "pipedream", "2bw")
PASSES = ("forward", "backward", "weight gradient")


def train(**tables):
    """The summary, and the trace's events."""
    with tempfile.TemporaryDirectory() as name:
        job, out = Path(name, "job.toml"), Path(name, "run")
        job.write_text(tomlkit.dumps({"data": {"name": "digits"}, **tables}))
        command = [sys.executable, "-m", "hetps", "train", job, "--out", out]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads((out / "summary.json").read_text()), [e for _, e in trace.read(out)]


def formula(schedule, forward, backward, weights):
    """The idle share, from the mean time of each kind of pass."""
    if schedule in ("zero-bubble-v", "pipedream", "2bw"):
        return 0
    whole = forward + backward + weights
    idle = (K - 1) * (forward + backward - weights) / (2 if schedule == "interleaved" else 1)
    return idle / (idle + M * whole)


def schedules():
    print(f"| schedule, K = {K}, M = {M} | versions | activations | idle | by the formula |")
    print("| --- | --- | --- | --- | --- |")
    for schedule in SCHEDULES:
        cuts = range(2, 9) if schedule in ("interleaved", "zero-bubble-v") else range(3, 9, 2)
        steps = 40 if schedule == "pipedream" else 8
        summary, events = train(
            model={"torch": f"{Path(__file__).resolve().parent}/equal_layers.py:build"},
            train={"steps": steps, "batch_size": M, "eval_every": steps},
            pipeline={"schedule": schedule, "microbatches": M},
            worker=[{"devices": ["cpu"] * K, "cuts": [*cuts], "slowdown": 12}],
        )
        steady = [e for e in events if 0.2 * steps < (e.args.minibatch or 0) <= 0.8 * steps]
        shares = []
        for rank in range(K):
            # From the end of one update to the end of a later one: whole periods.
            ends = [e.ts + e.dur for e in steady if (e.pid, e.name) == (rank, "update")]
            work = (e for e in events if e.pid == rank and e.args.minibatch)
            busy = sum(e.dur for e in work if min(ends) <= e.ts + e.dur / 2 <= max(ends))
            shares.append(1 - busy / (max(ends) - min(ends)))
        times = (sum(e.dur for e in steady if e.name == name) for name in PASSES)
        held = (" ".join(map(str, summary[f"{what}_held"])) for what in ("versions", "activations"))
        cells = (schedule, *held, f"{sum(shares) / K:.1%}", f"{formula(schedule, *times):.1%}")
        print("|", " | ".join(cells), "|", flush=True)


def modes():
    print("\n| mode | samples/s | against bsp |\n| --- | --- | --- |")
    baseline = None
    for sync in (
        {"mode": "bsp"},
        {"mode": "groups"},
        {"mode": "ssp", "D": 4},
        {"mode": "wsp", "D": 1},
    ):
        worker = {"devices": ["cpu"], "count": 4, "slowdown": 12, "stall": 5, "stall_chance": 0.25}
        summary, _ = train(
            model={"sizes": [64, 256, 256, 10]},
            train={"steps": 200, "eval_every": 200, "batch_size": 89},
            sync=sync,
            pipeline={"Nm": 4} if sync["mode"] == "wsp" else {},
            worker=[worker],
        )
        speed = summary["samples_per_second"]
        baseline = baseline or speed
        name = ", ".join(f"{key} = {value}" for key, value in sync.items()).removeprefix("mode = ")
        print(f"| {name} | {speed:,.0f} | {speed / baseline:.2f} |", flush=True)


schedules()
modes()
