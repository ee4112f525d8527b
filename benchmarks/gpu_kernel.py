"""The bandwidth of the reduction kernel, beside that of a copy on the same GPU.

python benchmarks/gpu_kernel.py [MEBIBYTES]
"""

import statistics
import sys
import time

import numpy as np

from hetps._comm.algorithms import kernels
from hetps._core.devices import gpu

device, nbytes = gpu(), int(sys.argv[1] if sys.argv[1:] else 256) << 20
a, b, out = (device.put(np.ones(nbytes // 4, np.float32)) for _ in range(3))
stream = device.cupy.cuda.get_current_stream()


def gigabytes_per_second(work, arrays):
    start = time.perf_counter()
    for _ in range(10):
        work()
    device.finish()
    return 10 * arrays * nbytes / (time.perf_counter() - start) / 1e9


rounds = [
    (
        gigabytes_per_second(lambda: kernels.combine(np.add, a, b, out), arrays=3),
        gigabytes_per_second(lambda: device.copy(out, a, stream), arrays=2),
    )
    for _ in range(9)
]
adding, copying = map(statistics.median, zip(*rounds, strict=True))
print(
    f"{device.model}: the float32 sum reads and writes {adding:.0f} GB/s, and a copy "
    f"{copying:.0f}: {adding / copying:.0%} (measured)"
)
