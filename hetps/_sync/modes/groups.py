"""The mode "groups": workers that are ready average their weights, a few at a time.

One matchmaker decides for all blocks. If each block had its own, three workers could each be left
waiting in a different one.
"""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from hetps._comm.transport.base import Topic
from hetps._comm.transport.channel import Channel
from hetps._comm.transport.loop import Queue, Signal
from hetps._core.devices import Array
from hetps._model.layout import Block
from hetps._sync.context import COORDINATOR, SyncContext
from hetps._sync.links import PeerLink
from hetps._sync.messages import Close, Finish, Group, Push, Snapshot
from hetps._sync.mixing import ConnectedComponents, GroupSettings
from hetps._sync.record import Averaging
from hetps._sync.ring import Ring


class GroupGenerator:
    """Free of arrays and I/O: a worker's steps in, groups out."""

    def __init__(self, start: Sequence[int], grouping: GroupSettings) -> None:
        """`start` is each worker's count of steps so far."""
        workers = len(start)
        self._size, self._components = (
            grouping.size,
            ConnectedComponents(workers, grouping.patience),
        )
        self._offers: list[deque[Push | Close]] = [deque() for _ in range(workers)]
        self._line = list(range(workers))
        """Those who were in a group longest ago come first."""
        self._steps, self._formed = list(start), 0

    def handle(self, worker: int, offer: Push | Close) -> Iterator[Group | Finish]:
        self._offers[worker].append(offer)
        while members := self._match():
            yield self._form(members)
        if all(offers and isinstance(offers[0], Close) for offers in self._offers):
            yield Finish()

    def _resting(self) -> tuple[int, ...]:
        heads = ((n, offers[0]) for n, offers in enumerate(self._offers) if offers)
        return tuple(n for n, head in heads if isinstance(head, Close) or head.halt)

    def _match(self) -> list[int]:
        resting = self._resting()
        active = [worker for worker in self._line if worker not in resting]
        if not active:  # All meet, so that they rest on the same weights.
            halted = any(isinstance(offers[0], Push) for offers in self._offers)
            return list(resting) if halted or not self._formed else []
        ready = [worker for worker in active if self._offers[worker]]
        if ready and self._components.must_join(active):
            stranger = [worker for worker in ready if self._components.apart([ready[0], worker])][
                :1
            ]
            ready = list(dict.fromkeys([ready[0], *stranger, *ready])) if stranger else []
        return sorted(ready[: self._size]) if len(ready) >= min(self._size, len(active)) else []

    def _form(self, members: list[int]) -> Group:
        resting = self._resting()
        self._components.note(members, [worker for worker in self._line if worker not in resting])
        for worker in members:
            if isinstance(offer := self._offers[worker][0], Push):
                self._steps[worker] = offer.last
                self._offers[worker].popleft()
            self._line.remove(worker)
            self._line.append(worker)
        self._formed += 1
        return Group(self._formed, tuple(members), tuple(self._steps[n] for n in members), resting)


async def generate_groups(sync: SyncContext, grouping: GroupSettings) -> None:
    """Runs on one rank. Each worker's first block speaks for it."""
    transport, workers = sync.transport, len(sync.owners[0])
    generator = GroupGenerator(sync.starts, grouping)

    async def listen(worker: int) -> None:
        offers: Channel[Push | Close] = Channel(
            transport, sync.owners[0][worker], Topic.REQUEST, incoming=Push | Close
        )
        offer = None
        while not isinstance(offer, Close):
            offer, _ = await offers.receive()
            for order in generator.handle(worker, offer):
                for member in order.members if isinstance(order, Group) else range(workers):
                    for block, owners in enumerate(sync.owners):
                        Channel(transport, owners[member], Topic.ORDER, block).send(order)

    await transport.loop.gather(listen(worker) for worker in range(workers))


class GroupLink(PeerLink):
    def __init__(self, sync: SyncContext, block: Block, changed: Signal, values: Array) -> None:
        self._updates: Queue[Array] = Queue()
        self._averaging = False
        super().__init__(sync, block, changed, values)

    @property
    def settled(self) -> bool:
        return not self._averaging

    def push(self, push: Push, *arrays: Array) -> None:
        self._updates.put(arrays[0])
        self._offer(push)

    def close(self) -> None:
        super().close()
        self._offer(Close())

    def _offer(self, offer: Push | Close) -> None:
        if self._block.index == 0:
            Channel(self._sync.transport, COORDINATOR, Topic.REQUEST).send(offer)

    def _snapshot(self) -> Snapshot:
        sees = tuple(self._steps * (n == self._worker) for n in range(len(self._owners)))
        return Snapshot(sees, self._steps + self._rule.delay)

    async def _combine(self) -> None:
        transport, log, index = self._sync.transport, self._sync.log, self._block.index
        orders: Channel[Group | Finish] = Channel(
            transport, COORDINATOR, Topic.ORDER, index, Group | Finish
        )
        while isinstance(group := (await orders.receive())[0], Group):
            self._averaging = True
            # A new buffer: the replica may still need the update, for a minibatch in flight.
            values = self._sync.device.lease(self._block.size, self._block.dtype)
            if stepped := group.steps[group.members.index(self._worker)] > self._steps:
                np.add(self._values, await self._updates.get(), out=values)
            else:
                values[...] = self._values
            members = [self._owners[n] for n in group.members]
            await Ring(transport, members, values, index).all_reduce(values)
            values /= len(group.members)
            log.record(Averaging(transport.rank, index, *group.facts))
            if stepped:
                self._advance(values)
            self._values, self._averaging = values, False
            self._changed.notify()
            if len(group.resting) == len(self._owners):
                self._publish(group.steps, at_rest=True)
