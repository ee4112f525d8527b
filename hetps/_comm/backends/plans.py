"""How long the slices of a plan should be, on the links at hand."""

import time

import numpy as np

from hetps._comm.transport.base import Topic
from hetps._comm.transport.channel import share
from hetps._comm.transport.loop import wait_all
from hetps._comm.transport.mpi import MpiTransport

# A little under a power of two, so that with its header a slice is within an MPI's eager limit.
_HEADER_BYTES = 1 << 10
SHORTEST, LONGEST = (64 << 10) - _HEADER_BYTES, 2 << 20
ON_GPUS = 32 << 20  # A GPU moves this in about the time that Python takes over a step.

_SLICE_SECONDS = 0.5e-3
_PROBE_BYTES = 1 << 20


async def fitting_slice(transport: MpiTransport) -> int:
    """The bytes that the slowest link carries in about half a millisecond, the same on all ranks.

    Shorter slices would keep Python busy. Longer ones fill the network's queues, where they hold
    up the handshakes of the slices that follow.
    """
    if len(set(transport.hosts)) == 1:
        return LONGEST
    # The first try also opens the connections.
    seconds = min([await _pass_on(transport), await _pass_on(transport)])
    slowest = max(await share(transport, seconds, float))
    carried = int(_PROBE_BYTES * _SLICE_SECONDS / slowest)
    return min(max((1 << carried.bit_length()) // 2 - _HEADER_BYTES, SHORTEST), LONGEST)


async def _pass_on(transport: MpiTransport) -> float:
    outgoing, incoming = np.ones((2, _PROBE_BYTES), np.uint8)
    after, before = ((transport.rank + step) % transport.size for step in (1, -1))
    start, tag = time.perf_counter(), Topic.PROBE.tag()
    await wait_all([transport.receive(incoming, before, tag), transport.send(outgoing, after, tag)])
    return time.perf_counter() - start
