"""The working memory of an in-place all-reduce of 1 GiB, and a check beyond 2^31 elements.

mpirun -n 2 python benchmarks/large_arrays.py       (Linux; about 5 GiB per rank)
"""

from pathlib import Path

import numpy as np

import hetps

comm = hetps.init()


def mebibytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def say(text):
    if comm.rank == 0:
        print(text, flush=True)


for dtype in (np.float32, np.float16):
    x = np.empty(2**30 // np.dtype(dtype).itemsize, dtype)
    for algorithm in (
        "auto",
        "ring",
        "two-level",
        "tree",
        "doubling",
        "halving-doubling",
        "server",
    ):
        x.fill(1)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = mebibytes("VmRSS")
        comm.all_reduce(x, out=x, algorithm=algorithm)
        added = comm.all_reduce(np.array(mebibytes("VmHWM") - before), "max")
        assert x[::4099].min() == x[::4099].max() == comm.size
        say(f"1 GiB of {x.dtype}, {algorithm}: at most {added:.1f} MiB more per rank, measured")
    del x

x = np.empty(2**31 + 8, np.uint8)
for algorithm in ("auto", "ring", "ring-whole", "mpi"):
    x.fill(1)
    x[-1] = 7
    comm.all_reduce(x, out=x, algorithm=algorithm)
    assert (x[:-1].min(), x[:-1].max(), x[-1]) == (comm.size, comm.size, 7 * comm.size)
    x.fill(comm.rank + 1)
    comm.broadcast(x, out=x, algorithm=algorithm)
    assert x.min() == x.max() == 1
    say(f"2^31 + 8 elements, {algorithm}: all_reduce and broadcast are right")
