"""Trains the same PyTorch models with hetps, DDP, PyTorch's pipelining and a plain mpi4py loop.

python benchmarks/peers/run.py [replicas] [stages] [one] [two-hosts] [hosts] [--rounds N]

Each rank has one thread. The contenders take turns, each in fresh processes. The figures are
samples/s: the median and the range of the rounds, and the ratio to the first column.
A round of all parts takes about four minutes. The two with hosts run only if they are named;
they need root, for tools/testhosts.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from hetps._launch.launcher import python_on_ranks

HERE = Path(__file__).absolute().parent
sys.path.append(str(HERE.parent))
from tables import heading, row  # noqa: E402

REPLICATED = {"small": (64, 1500), "wide": (32, 120), "conv": (64, 120)}  # Batch size, and steps.
PARTS = {  # The tasks, and each contender's ranks on a host.
    "replicas": (REPLICATED, {"DDP": 2, "mpi4py loop": 2, "hetps bsp": 2, "plain loops": 2}),
    "stages": ({"deep": (256, 150)}, {"PyTorch 1F1B": 2, "hetps 1f1b": 2, "hetps hetpipe": 2}),
    "one": (REPLICATED, {"plain loops": 1, "hetps bsp": 1}),
    "two-hosts": (
        {"small": (64, 300), "wide": (32, 20), "conv": (64, 120)},
        {"DDP": 1, "hetps bsp": 1},
    ),
    "hosts": (
        {"wide": (32, 32)},
        {"DDP": 1, "mpi4py loop": 1, "hetps wsp, D = 0": 2, "hetps wsp, D = 1": 2},
    ),
}


def speeds(part, contender, ranks, folder):
    words = [str(HERE / "contenders.py"), contender, str(folder), json.dumps(PARTS[part][0])]
    command, environment = python_on_ranks(ranks, words)
    environment |= {"OMP_NUM_THREADS": "1", "MPIEXEC_TIMEOUT": "600"}
    if count := {"two-hosts": 2, "hosts": 4}.get(part):
        hosts = [
            HERE.parent.parent / "tools/testhosts",
            f"-H{count}",
            f"-p{ranks}",
            "-r1gbit",
            "--",
        ]
        command = [*hosts, sys.executable, *words]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment |= {"GLOO_SOCKET_IFNAME": "eth0", "PATH": path}
    subprocess.run(command, env=environment, check=True)
    return json.loads((folder / "speeds.json").read_text())


def compare(part, rounds, folder):
    tasks, contenders = PARTS[part]
    results = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, ranks in contenders.items():
            results[name].append(speeds(part, name, ranks, folder))
    heading(f"{part}: model", *contenders)
    for net in tasks:
        runs = [[each[net] for each in results[name]] for name in contenders]
        medians = [*map(statistics.median, runs)]
        cells = (
            f"{median:,.0f} ({min(own):,.0f} to {max(own):,.0f}), {median / medians[0]:.2f}x"
            for median, own in zip(medians, runs, strict=True)
        )
        row(net, *cells)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["replicas", "stages", "one"])
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    random = np.random.default_rng(0)
    images = random.standard_normal((16_384, 1, 28, 28), np.float32)
    np.savez(Path(scratch, "data.npz"), x=images, y=random.integers(10, size=len(images)))
    for name in args.parts:
        compare(name, args.rounds, Path(scratch))
