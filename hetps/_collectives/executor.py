"""The one loop that runs every plan.

The array is cut into slices, and the plan runs on each. A few slices are under way at once,
each in its own lane, so one lane's chunk is on the wire while another's is being reduced:

    lane 0   send ---- reduce  send ---- copy | send ----
    lane 1      send ---- reduce  send ---- copy | send --
"""

from collections.abc import Sequence

import numpy as np

from hetps._collectives.plan import Plan, Verb
from hetps._devices import Array
from hetps._partition import split_evenly
from hetps._transport.base import Topic, Transport
from hetps._transport.loop import Future, wait_all

CHUNK_BYTES = 512 << 10
LANES = 2


async def execute(
    plan: Plan,
    transport: Transport,
    ranks: Sequence[int],
    combine: np.ufunc,
    x: Array,
    out: Array,
    conversation: int = 0,
    chunk_bytes: int | None = None,
) -> None:
    """Runs `plan` among `ranks` from flat `x` into `out`, which is `x` or apart from it.

    Plans that run at the same time between the same ranks need different `conversation`s.
    """
    chunk_size = max(1, (chunk_bytes or CHUNK_BYTES) // x.itemsize)
    length = plan.chunks * chunk_size
    starts = range(0, len(x), length)

    async def run_lane(number: int) -> None:
        tag = Topic.PLAN.tag(conversation * LANES + number)
        lane = _Lane(transport, ranks, tag, combine, np.empty(min(chunk_size, len(x)), x.dtype))
        for start in starts[number::LANES]:
            result = out[start : start + length]
            await lane.run(plan, result if x is out else x[start : start + length], result)

    await transport.loop.gather(run_lane(number) for number in range(min(LANES, len(starts))))


class _Lane:
    def __init__(
        self, transport: Transport, ranks: Sequence[int], tag: int, combine: np.ufunc, spare: Array
    ) -> None:
        self._transport, self._ranks, self._tag = transport, ranks, tag
        self._combine, self._spare = combine, spare

    async def run(self, plan: Plan, x: Array, out: Array) -> None:
        cuts = split_evenly(len(x), plan.chunks)
        results = [out[cut] for cut in cuts]
        # A chunk is read from x until it is first written, which saves copying x to out.
        values = list(results) if x is out else [x[cut] for cut in cuts]
        sends: list[list[Future[None]]] = [[] for _ in cuts]
        for verb, chunk, peer in plan.steps:
            value, result, rank = values[chunk], results[chunk], self._ranks[peer]
            if verb is Verb.SEND:
                sends[chunk].append(self._transport.send(value, rank, self._tag))
                continue
            overwrites = value is result
            arrival = self._spare[: len(value)] if overwrites and verb is Verb.REDUCE else result
            if overwrites and arrival is result:
                await wait_all(sends[chunk])
            await self._transport.receive(arrival, rank, self._tag)
            if verb is Verb.REDUCE:
                if overwrites:
                    await wait_all(sends[chunk])
                self._combine(arrival, value, out=result)
            values[chunk] = result
        for value, result, pending in zip(values, results, sends, strict=True):
            if value is not result:
                result[...] = value
            await wait_all(pending)
