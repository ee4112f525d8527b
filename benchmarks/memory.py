"""What recomputing, swapping and 16 bits save, and what they cost. All runs are real.

python benchmarks/memory.py [savings] [depth] [limit] [precision]       about five minutes
"""

import csv
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import tomlkit
from planning import ROOT
from tables import heading, row

WIDTH, BATCH = 128, 2048
MIB = 2**20


def train(job, *settings, limit=None):
    """The summary, with the median seconds of a step; None if it fails within `limit` bytes."""
    with tempfile.TemporaryDirectory() as name:
        out, path = Path(name, "run"), job
        if isinstance(job, dict):
            (path := Path(name, "job.toml")).write_text(tomlkit.dumps(job))
        result = subprocess.run(
            [
                sys.executable,
                "-m",
                "hetps",
                "train",
                path,
                "--out",
                out,
                *(f"--set={s}" for s in settings),
            ],
            check=not limit,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL if limit else None,
            preexec_fn=limit and (lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))),
        )
        if result.returncode:
            return None
        times = [
            float(row["seconds"])
            for row in csv.DictReader((out / "metrics.csv").read_text().splitlines())
        ]
        step = statistics.median(b - a for a, b in pairwise(times[1:]))
        return json.loads((out / "summary.json").read_text()) | {"step": step}


def deep(depth, width=WIDTH, batch=BATCH, stages=1, steps=5):
    return {
        "model": {"sizes": [*[width] * depth, 10]},
        "data": {"name": "synthetic", "shape": [width], "samples": 16 * batch},
        "train": {"steps": steps, "batch_size": batch},
        "optimizer": {"lr": 1e-6},
        "pipeline": {"schedule": "1f1b"},
        "worker": [{"devices": ["cpu"] * stages}],
    }


def peaks(summary):
    """Of the fullest stage: measured MiB, predicted MiB, and the error."""
    measured, predicted = max(
        zip(summary["memory_measured"], summary["memory_predicted"], strict=False)
    )
    return f"{measured / MIB:,.0f}", f"{predicted / MIB:,.0f}", f"{predicted / measured - 1:+.0%}"


def savings():
    heading("256 layers", "measured MiB", "predicted", "error", "activations, times less", "time")
    settings = (
        [],
        ["memory.recompute=sqrt"],
        ["memory.budget=82MiB", "memory.swap=false"],
        ["memory.swap=true"],
        ["model.dtype=bfloat16"],
    )
    weights = 2 * 4 * 256 * WIDTH * WIDTH  # And their gradients.
    turns = [[train(deep(256), *each) for each in settings] for _ in range(2)]
    for number, each in enumerate(settings):
        plain, own = (turns[0][n]["memory_measured"][0] - weights for n in (0, number))
        less = plain / own
        time = statistics.median(turn[number]["step"] / turn[0]["step"] for turn in turns)
        label = ", ".join(f"`{setting}`" for setting in each) or "plain"
        row(label, *peaks(turns[0][number]), f"{less:.1f}", f"{time:.2f}")


def depth():
    heading(
        "layers, with `recompute = sqrt`",
        "measured MiB",
        "predicted",
        "error",
        "MiB / sqrt(layers)",
    )
    for layers in (64, 256, 1024):
        summary = train(deep(layers, 32, 4 * BATCH, steps=3), "memory.recompute=sqrt")
        row(layers, *peaks(summary), f"{summary['memory_measured'][0] / MIB / layers**0.5:.1f}")


def limit():
    heading(
        "under `ulimit -d`, for each rank",
        "without a budget",
        "with one: measured MiB",
        "predicted",
        "error",
    )
    for label, job, most, budget in (
        ("512 MiB; 512 MiB of activations", deep(256, batch=2 * BATCH, steps=3), 512, 200),
        ("1 GiB; 752 MiB of weights on 4 stages", deep(48, 2048, 16, 4, steps=3), 1024, 640),
    ):
        plain, frugal = (
            train(job, *each, limit=most * MIB) for each in ([], [f"memory.budget={budget}MiB"])
        )
        row(label, "trains" if plain else "fails", *(peaks(frugal) if frugal else ["fails"] * 3))


def precision():
    heading(
        "Fashion-MNIST, 2 epochs", "test accuracy, seeds 0 to 2", "mean", "minibatches left out"
    )
    for dtype in ("float32", "bfloat16", "float16"):
        settings = (f"model.dtype={dtype}", "train.epochs=2", "sync.deterministic=true")
        runs = [
            train(ROOT / "examples/fashion-mnist.toml", *settings, f"train.seed={n}")
            for n in range(3)
        ]
        scores = [run["test_accuracy"] for run in runs]
        skipped = sum(sum(run.get("overflows", ())) for run in runs)
        row(
            dtype,
            ", ".join(f"{each:.2%}" for each in scores),
            f"{statistics.fmean(scores):.2%}",
            skipped,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (savings, depth, limit, precision)}
    for name in sys.argv[1:] or parts:
        parts[name]()
