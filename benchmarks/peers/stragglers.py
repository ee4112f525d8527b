"""DistributedOptimizer's `wsp` beside DDP, on four workers that stall at random (emulated).

python benchmarks/peers/stragglers.py [speed] [accuracy] [--seeds N] [--rates A,B] [--beta1 A,B]

Before each step a worker sleeps for 10 ms, or on a random quarter of its steps for 50 ms. Both
contenders meet the same stalls, and train the small MLP on Fashion-MNIST with Adam, whose rate
falls linearly to 0 over five epochs. `speed` takes two minutes. `accuracy` takes twenty: it tries
each rate and momentum on both with a seed of its own, and then runs the best with the other seeds.
"""

import argparse
import copy
import itertools
import json
import math
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).absolute().parent.parent))
from tables import heading, row

from hetps._comm.transport.world import launcher
from hetps._launch.launcher import python_on_ranks

WORKERS, BATCH, STEP_SECONDS, SLOWDOWN, STALLS = 4, 64, 0.01, 5, 0.25
TARGET, EPOCHS, STEPS_PER_LOOK, TUNING_SEED = 0.87, 5, 26, 99
STALE = {"wsp": {"Nm": 1, "D": 8}, "wsp, Nm = 4": {"Nm": 4, "D": 2}}


def train(contender, beta1, rate, seed, epochs):
    """On every rank. Returns the samples/s, and the seconds until worker 0 was on target."""
    import nets
    import torch
    from contenders import WORLD, join_gloo, join_hetps

    from hetps._data import idx
    from hetps.torch import DistributedOptimizer

    (x, y), (test_x, test_y) = (
        (torch.tensor(each.x) / 255, torch.tensor(each.y).long())
        for each in idx.read("fashion-mnist", None)
    )
    torch.manual_seed(seed)
    model = forward = nets.small()
    optimizer = torch.optim.Adam(model.parameters(), rate, (beta1, 0.999))
    steps = EPOCHS * math.ceil(len(y) / WORKERS / BATCH)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    if contender in STALE:
        optimizer = DistributedOptimizer(optimizer, model, "wsp", **STALE[contender])
    else:
        {"DDP": join_gloo, "DDP on hetps": join_hetps}[contender]()
        forward = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    stalls, seconds = random.Random(seed * WORKERS + WORLD.rank), 0.0
    for epoch in range(1, epochs + 1):
        batches, copies = torch.randperm(len(y))[WORLD.rank :: WORKERS].split(BATCH), []
        WORLD.Barrier()
        start = time.perf_counter() - seconds
        for step, rows in enumerate(batches, 1):
            time.sleep(STEP_SECONDS * (SLOWDOWN if stalls.random() < STALLS else 1))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(forward(x[rows]), y[rows]).backward()
            optimizer.step()
            scheduler.step()
            if step % STEPS_PER_LOOK == 0 and not WORLD.rank:
                copies.append((time.perf_counter() - start, copy.deepcopy(model)))
        if contender in STALE:
            optimizer.finish()
        seconds = max(WORLD.allgather(time.perf_counter() - start))
        with torch.no_grad():  # The clock stands still.
            hits = (
                t for t, m in copies if (m(test_x).argmax(1) == test_y).float().mean() >= TARGET
            )
            reached = WORLD.bcast(next(hits, math.inf))
        samples = epoch * len(y)
        if reached < math.inf:
            break
    return samples / seconds, reached


def run(contender, tasks):
    command, environment = python_on_ranks(WORKERS, [__file__, contender, json.dumps(tasks)])
    environment |= {"OMP_NUM_THREADS": "1", "MPIEXEC_TIMEOUT": "900"}
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def spread(values, digits):
    middle, low, high = (f"{f(values):,.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle} ({low} to {high})".replace("inf", "never")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "accuracy"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rates", default="0.002,0.004,0.008")
    parser.add_argument("--beta1", default="0,0.9")
    args = parser.parse_args()
    seeds = range(args.seeds)
    if "speed" in args.parts:
        heading("contender", "samples/s", "ratio")
        first = None
        for name in ("DDP", "DDP on hetps", *STALE):
            speeds = [speed for speed, _ in run(name, [(0.9, 1e-3, n, 1) for n in seeds])]
            first = first or statistics.median(speeds)
            row(name, spread(speeds, 0), f"{statistics.median(speeds) / first:.2f}x")
    if "accuracy" in args.parts:
        axes = (map(float, text.split(",")) for text in (args.beta1, args.rates))
        grid = [*itertools.product(*axes)]
        heading("contender", *(f"beta1 {b}, rate {n}" for b, n in grid), f"seconds to {TARGET:.0%}")
        for name in ("DDP", "wsp"):
            tuning = [t for _, t in run(name, [(*point, TUNING_SEED, EPOCHS) for point in grid])]
            best = grid[tuning.index(min(tuning))]
            times = [t for _, t in run(name, [(*best, n, EPOCHS) for n in seeds])]
            row(name, *(f"{t:.1f}".replace("inf", "never") for t in tuning), spread(times, 1))


if not launcher():
    main()
else:
    results = [train(sys.argv[1], *task) for task in json.loads(sys.argv[2])]
    if not launcher().rank:
        print(json.dumps(results), flush=True)
