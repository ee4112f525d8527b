"""The mode "bsp": each round's gradients are summed, and the optimizer steps once."""

from functools import partial

from hetps._comm.transport.loop import Queue
from hetps._core.devices import Array
from hetps._formats.job import Job
from hetps._sync.context import SyncContext
from hetps._sync.links import Link, LocalBlock, PeerLink
from hetps._sync.messages import ORDERS, GradientInfo, Push, Snapshot, pooled
from hetps._sync.modes.base import SyncMode
from hetps._sync.record import Addition, hosts_of
from hetps._sync.staleness import Staleness


class Bsp(SyncMode):
    """Bulk synchronous parallel, by all-reduce as in DDP, or on servers."""

    needs_server = False

    def rule(self, job: Job, delay: int) -> Staleness:
        return Staleness(delay, 1, 0, combined=True)

    def default_in_flight(self, stages: int) -> int:
        return 1

    def link(self, sync: SyncContext, local: LocalBlock) -> Link:
        return AllReduceLink(sync, local) if local.owners else super().link(sync, local)


class AllReduceLink(PeerLink):
    """An all-reduce of the gradients, with the optimizer's step between its two halves.

    So each of the block's owners steps, and has the optimizer's state for, only its own segment.
    """

    def __init__(self, sync: SyncContext, local: LocalBlock) -> None:
        super().__init__(sync, local)
        self._step = local.make_step()
        self._gradients: Queue[tuple[Push, Array] | None] = Queue()

    def push(self, push: Push, *arrays: Array) -> None:
        self._gradients.put((push, arrays[0]))

    def close(self) -> None:
        super().close()
        self._gradients.put(None)

    def _snapshot(self) -> Snapshot:
        return Snapshot((self._steps,) * len(self._owners), self._rule.last_served_by(self._steps))

    async def _combine(self) -> None:
        me, index, unpublished = self._sync.transport.rank, self._block.index, True
        workers, hosts = tuple(range(len(self._owners))), hosts_of(self._group)
        peers = (rank for rank in self._owners if rank != me)
        others = [self._sync.channel(rank, ORDERS, index, GradientInfo) for rank in peers]
        while item := await self._gradients.get():
            push, gradient = item
            for other in others:
                other.send(push.gradient)
            info = pooled([push.gradient, *[(await other.receive())[0] for other in others]])
            step = partial(self._step_on, gradient, info, push.last)
            algorithm = await self._group.reduce_step_gather(gradient, step)
            self._advance(gradient)
            entry = Addition(me, index, workers, push.first, push.last, algorithm, hosts)
            self._sync.log.record(entry)
            if push.halt:
                self._publish(self._snapshot().sees, quiescent=True)
            unpublished = not push.halt
        if unpublished:
            self._publish(self._snapshot().sees, quiescent=True)

    async def _step_on(self, total: Array, info: GradientInfo, round_: int, own: slice) -> None:
        start = self._sync.transport.loop.now()
        await self._step(total[own], info, self._values[own], round_)
        self._sync.log.trace("update", start, round_)
