"""Shares a host's cores among its ranks. Left alone, each would start a thread per core."""

import os
import socket
import sys

import threadpoolctl

from hetps._transport.base import Transport
from hetps._transport.channel import share

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


async def share_cores(transport: Transport) -> None:
    """Limits this rank's threads to its share, unless the user has set a number."""
    host, cores = socket.gethostname(), usable_cores()
    places = await share(transport, (host, cores), tuple[str, set[int]])
    rivals = sum(1 for other, theirs in places if other == host and cores & theirs)
    if not any(variable in os.environ for variable in THREAD_VARIABLES):
        limit_threads(max(1, len(cores) // rivals))


def limit_threads(threads: int) -> None:
    threadpoolctl.threadpool_limits(threads)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)


def threads_in_use() -> int:
    return max((pool["num_threads"] for pool in threadpoolctl.threadpool_info()), default=1)
