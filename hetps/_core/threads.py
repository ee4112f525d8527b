"""The cores that this process may use, and the thread pools of BLAS and PyTorch."""

import os
import sys

import threadpoolctl

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def limit_threads(threads: int) -> None:
    threadpoolctl.threadpool_limits(threads)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)


def threads_in_use() -> int:
    return max((pool["num_threads"] for pool in threadpoolctl.threadpool_info()), default=1)
