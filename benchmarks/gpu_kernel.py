"""Times the ring's kernel on one GPU, beside a copy that reads and writes as many bytes.

python benchmarks/gpu_kernel.py [MEBIBYTES] [--ranks 2,4,8] [--slot-kibibytes 64,128,256]

All ranks share the GPU's memory and its cache, so this says nothing of links or of NCCL.
"""

import argparse
import statistics
import sys
import time
from functools import partial
from itertools import product

import numpy as np
import one_gpu

from hetps._comm.algorithms.collective import Team
from hetps._comm.backends.gpu import executor
from hetps._comm.call import ArraySpec, Call, agree_on
from hetps._core.devices import gpu, to_host

CALLS, ROUNDS = 5, 5


def seconds(device, *works):
    """The median time of one call of each, by CUDA events, in alternation."""

    def repeated(work):
        work()  # Keeps the GPU busy while the first timed call is queued.
        return device.timed(lambda: [work() for _ in range(CALLS)], time.perf_counter)[1] / CALLS

    rounds = [[*map(repeated, works)] for _ in range(ROUNDS)]
    return [*map(statistics.median, zip(*rounds, strict=True))]


def race(device, everyone, nbytes):
    """The seconds of the all-reduce and of the copy, the bytes that each moves, and a check."""
    ranks, count = len(everyone.executors), nbytes // 4
    call = Call("all_reduce", "sum", x=ArraySpec("float32", (count,), True))
    tasks = [agree_on(call, Team(n, ranks, 0, (0,) * ranks)).task for n in range(ranks)]
    pattern = np.resize(np.arange(251, dtype=np.float32), count)
    on_gpu = device.put(pattern)
    xs = [on_gpu + np.float32(rank) for rank in range(ranks)]
    outs = [device.empty(count, np.float32) for _ in xs]
    # Each rank reads x and writes out, and 2(n - 1) messages of each chunk are written and read.
    source, target = (device.empty((3 * ranks - 2) * nbytes, np.uint8) for _ in range(2))
    copy = partial(device.copy, target, source, device.cupy.cuda.get_current_stream())
    ours, theirs = seconds(device, everyone.bind("ring", tasks, xs, outs), copy)
    expected = pattern * ranks + sum(range(ranks))
    return ours, theirs, 2 * source.nbytes, all((to_host(out) == expected).all() for out in outs)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )

    def numbers(text):
        return [*map(int, text.split(","))]

    parser.add_argument("mebibytes", type=int, nargs="?", default=256, help="the largest size")
    parser.add_argument("--ranks", type=numbers, default=[2, 4, 8])
    parser.add_argument("--slot-kibibytes", type=numbers, default=[executor.SLOT_BYTES >> 10])
    args, device = parser.parse_args(), gpu()
    module = one_gpu.module(device, one_gpu.source([executor.Variant("add", "float32", "float32")]))
    sizes = [n for n in (1, 16, 64, 256, 1024) if n <= args.mebibytes]
    print(f"{device.model}: a float32 ring all-reduce with all ranks on one GPU (measured)")
    print("ranks  channels  slot KiB    MiB   ring us  ring GB/s  copy GB/s  ring/copy")
    for ranks, slot in product(args.ranks, args.slot_kibibytes):
        if not (channels := device.multiprocessors // ranks):
            print(f"# Left out: {ranks} ranks, since the GPU has too few multiprocessors")
            continue
        everyone = one_gpu.AllRanks(device, module, executor.Fifos(ranks, channels, slot << 10))
        for size in sizes:
            if (8 * ranks << 20) * size > device.memory // 2:
                print(
                    f"# Left out: {size} MiB on {ranks} ranks, since the GPU has too little memory"
                )
                continue
            ours, copy, moved, is_right = race(device, everyone, size << 20)
            print(
                f"{ranks:5}{channels:10}{slot:10}{size:7}{ours * 1e6:10.1f}"
                f"{moved / ours / 1e9:11.1f}{moved / copy / 1e9:11.1f}{copy / ours:11.0%}"
            )
            if not is_right:
                sys.exit("the sums are wrong")


if __name__ == "__main__":
    main()
