"""Shares a host's cores among its ranks."""

import os
import sys

from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import share
from hetps._core.threads import THREAD_VARIABLES, limit_threads, usable_cores


async def share_cores(transport: Transport, most: int = sys.maxsize) -> None:
    """Limits this rank's threads to its share of the cores, unless the user has set a number.

    Left alone, each rank would start a thread for every core.
    """
    host, cores = transport.hosts[transport.rank], usable_cores()
    places = await share(transport, (host, cores), tuple[str, set[int]])
    sharers = sum(1 for other, theirs in places if other == host and cores & theirs)
    if not any(variable in os.environ for variable in THREAD_VARIABLES):
        limit_threads(max(1, min(most, len(cores) // sharers)))
