"""Trains the same PyTorch models with hetps, DDP, PyTorch's pipelining and a plain mpi4py loop.

python benchmarks/peers/run.py [PART]... [--rounds N]

Each rank has one thread. The contenders take turns, each in fresh processes. The figures are
samples/s: the median and the range of the rounds, and the ratio to the first column.
The parts replicas, scripts, stages and one run by default, in about five minutes a round. The parts
two-hosts, scripts-two-hosts, scripts-1gbit and hosts need root, for tools/testhosts.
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
ON_SLOW_LINKS = {"small": (64, 300), "wide": (32, 20), "conv": (64, 120)}
SCRIPTS = ["DDP", "DDP on hetps", "DistributedOptimizer"]
PARTS = {  # The tasks, and each contender's ranks on a host.
    "replicas": (REPLICATED, {"DDP": 2, "mpi4py loop": 2, "hetps bsp": 2, "plain loops": 2}),
    "stages": ({"deep": (256, 150)}, {"PyTorch 1F1B": 2, "hetps 1f1b": 2, "hetps hetpipe": 2}),
    "one": (REPLICATED, {"plain loops": 1, "hetps bsp": 1}),
    "two-hosts": (ON_SLOW_LINKS, {"DDP": 1, "hetps bsp": 1}),
    "scripts": (REPLICATED, dict.fromkeys(SCRIPTS, 2)),
    "scripts-two-hosts": (REPLICATED, dict.fromkeys(SCRIPTS, 1)),
    "scripts-1gbit": (ON_SLOW_LINKS, dict.fromkeys(SCRIPTS, 1)),
    "hosts": (
        {"wide": (32, 32)},
        {"DDP": 1, "mpi4py loop": 1, "hetps wsp, D = 0": 2, "hetps wsp, D = 1": 2},
    ),
}
HOSTS = {  # The options of tools/testhosts.
    "two-hosts": ["-H2", "-r1gbit"],
    "scripts-two-hosts": ["-H2"],
    "scripts-1gbit": ["-H2", "-r1gbit"],
    "hosts": ["-H4", "-r1gbit"],
}


def speeds(part, contender, ranks, folder):
    words = [str(HERE / "contenders.py"), contender, str(folder), json.dumps(PARTS[part][0])]
    command, environment = python_on_ranks(ranks, words)
    environment |= {"OMP_NUM_THREADS": "1", "MPIEXEC_TIMEOUT": "600"}
    if part in HOSTS:
        hosts = [HERE.parent.parent / "tools/testhosts", *HOSTS[part], f"-p{ranks}", "--"]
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
parser.add_argument("parts", nargs="*", default=["replicas", "scripts", "stages", "one"])
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    random = np.random.default_rng(0)
    images = random.standard_normal((16_384, 1, 28, 28), np.float32)
    np.savez(Path(scratch, "data.npz"), x=images, y=random.integers(10, size=len(images)))
    for name in args.parts:
        compare(name, args.rounds, Path(scratch))
