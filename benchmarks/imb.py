"""Checks `hetps bench --impl mpi` against the Intel MPI Benchmarks, which call the same MPI from C.

.venv-intel/bin/python benchmarks/imb.py [TURNS]       (the extra `intel` brings IMB-MPI1)

The two take turns on 2 ranks, and each one's least time is shown, since noise only adds to it.
Their difference is Python's share of a call.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tables import heading, row

from hetps._bench import reading

BIN, SIZES = Path(sys.executable).parent, [4**power for power in range(1, 12)]
os.environ["LD_LIBRARY_PATH"] = str(BIN.parent / "lib")  # IMB-MPI1 does not find it itself.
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
        for _ in range(int(sys.argv[1]) if sys.argv[1:] else 11)
    ]
    heading(f"{theirs}, bytes", "IMB, us", "hetps bench, us", "ratio", "ratio of the medians")
    for number, size in enumerate(SIZES):
        c, python = ([turn[side][number] for turn in turns] for side in (0, 1))
        ratios = (f"{pick(python) / pick(c):.2f}" for pick in (min, statistics.median))
        row(f"{size:,}", f"{min(c):.2f}", f"{min(python):.2f}", *ratios)
