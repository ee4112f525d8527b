"""How much of a non-blocking all-reduce's time is hidden behind a busy Python loop.

tools/testhosts -r 1gbit -- python benchmarks/overlap.py
"""

import statistics
import time

import numpy as np

import hetps

comm, x = hetps.init(), np.zeros(4 << 20, np.float32)


def timed(action):
    comm.barrier()
    start = time.perf_counter()
    action()
    return comm.all_reduce(time.perf_counter() - start, "max")


def count(steps):
    """Holds the GIL as much as Python can."""
    for _ in range(steps):
        pass


def overlapped():
    handle = comm.nonblocking.all_reduce(x, out=x)
    count(steps)
    handle.wait()


alone = min(timed(lambda: comm.all_reduce(x, out=x)) for _ in range(3))
steps = int(10**7 * alone / timed(lambda: count(10**7)))
shares = []
for _ in range(15):
    alone, busy = timed(lambda: comm.all_reduce(x, out=x)), timed(lambda: count(steps))
    shares.append((alone + busy - timed(overlapped)) / min(alone, busy))
if comm.rank == 0:
    low, median, high = statistics.quantiles(shares)
    print(f"all-reduce {alone * 1e3:.0f} ms, loop {busy * 1e3:.0f} ms")
    print(f"hidden: {median:.0%} (quartiles {low:.0%} and {high:.0%})")
