"""How much of a non-blocking all-reduce's time is hidden behind a busy Python loop.

tools/testhosts -r 1gbit -- python benchmarks/overlap.py

Both loops hold the GIL, and last as long as the all-reduce does alone. If no core is spare, the
loop of fixed work is also slowed by the CPU time that the network stack takes.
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
    for _ in range(steps):
        pass


def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def hidden(loop):
    def overlapped():
        handle = comm.nonblocking.all_reduce(x, out=x)
        loop()
        handle.wait()

    alone, busy = timed(lambda: comm.all_reduce(x, out=x)), timed(loop)
    return (alone + busy - timed(overlapped)) / min(alone, busy)


seconds = min(timed(lambda: comm.all_reduce(x, out=x)) for _ in range(3))
steps = int(10**7 * seconds / timed(lambda: count(10**7)))
loops = {"a fixed time": lambda: spin(seconds), "fixed work": lambda: count(steps)}
for name, loop in loops.items():
    low, median, high = statistics.quantiles(hidden(loop) for _ in range(15))
    if comm.rank == 0:
        print(
            f"a loop of {name} hides {median:.0%} of {seconds * 1e3:.0f} ms "
            f"(quartiles {low:.0%} and {high:.0%})"
        )
