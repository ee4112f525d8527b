"""Checks `hetps bench --impl mpi` against the Intel MPI Benchmarks, which call the same MPI from C.

.venv-intel/bin/python benchmarks/imb.py [TURNS]       (the extra `intel` brings IMB-MPI1)

The two take turns on 2 ranks. The difference of their times is Python's share of a call.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tables import heading, row

from hetps._bench import reading

BIN, SIZES = Path(sys.executable).parent, [4**power for power in range(1, 13)]
NAMES = {"latency": "PingPong", "all_reduce": "Allreduce"}


def times(*command):
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as text:
        Path(folder, "sizes").write_text("\n".join(map(str, SIZES)))
        subprocess.run([BIN / "mpiexec", "-n", "2", *command], cwd=folder, stdout=text, check=True)
        (results,) = reading.read(
            saved if (saved := Path(folder, "json")).exists() else log
        ).benchmarks
    (rows,) = results.implementations.values()
    return [each.out_of_place.time_us for each in rows]


for ours, theirs in NAMES.items():
    bench = [sys.executable, "-m", "hetps", "bench", ours, "--impl=mpi", "--json=json"]
    turns = [
        (
            times(BIN / "IMB-MPI1", theirs, "-msglen", "sizes"),
            times(*bench, f"-b{SIZES[0]}", f"-e{SIZES[-1]}", "-f4"),
        )
        for _ in range(int(sys.argv[1]) if sys.argv[1:] else 7)
    ]
    heading(f"{theirs}, bytes", "IMB, us", "hetps bench, us", "ratio", "its range")
    for number, size in enumerate(SIZES):
        pairs = [(c[number], python[number]) for c, python in turns]
        medians = (f"{statistics.median(side):.2f}" for side in zip(*pairs, strict=True))
        ratios = sorted(python / c for c, python in pairs)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        row(f"{size:,}", *medians, f"{statistics.median(ratios):.2f}", spread)
