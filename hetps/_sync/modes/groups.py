"""The mode "groups": workers that are ready average their weights, a few at a time.

One `GroupGenerator` decides for all blocks. If each block had its own, three workers could each be
left waiting in a different group.
"""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from hetps._comm.transport.loop import Queue
from hetps._core.devices import Array
from hetps._formats.job import SyncConfig
from hetps._sync.context import COORDINATOR, SyncContext
from hetps._sync.links import Link, LocalBlock, PeerLink
from hetps._sync.messages import ORDERS, REQUESTS, Close, Finish, Group, Push, Snapshot
from hetps._sync.mixing import ConnectedComponents, GroupSettings
from hetps._sync.modes.base import SyncMode
from hetps._sync.record import Averaging, hosts_of
from hetps._sync.staleness import Staleness

_PATIENCE = 4  # Groups for each worker; it lets the others run about 8 steps ahead of a straggler.


class PartialAllReduce(SyncMode):
    """Prague's partial all-reduce. There are no global weights, and no barrier."""

    needs_server = allows_server = False

    def rule(self, keys: SyncConfig, in_flight: int, delay: int) -> Staleness:
        return Staleness(delay, 1, None)

    def refusal(self, keys: SyncConfig) -> str | None:
        if keys.deterministic or keys.pull == "lazy":
            return (
                '"groups" joins whoever is ready, and pulls nothing, so it cannot be deterministic '
                'or lazy; remove that, or use "ssp"'
            )
        return super().refusal(keys)

    def grouping(self, keys: SyncConfig, workers: int) -> GroupSettings:
        return GroupSettings(keys.group_size, _PATIENCE * workers)

    def weight(self, workers: int) -> int:
        return workers  # Averaging thins an update out over all the workers' copies.

    def counts_that_matter(self, worker: int, sees: Sequence[int]) -> Sequence[int]:
        return [sees[worker]]

    def links(self, sync: SyncContext, blocks: Sequence[LocalBlock]) -> list[Link]:
        return [GroupLink(sync, each) for each in blocks]

    async def coordinate(self, sync: SyncContext, keys: SyncConfig) -> None:
        """Runs the group generator. The owner of a worker's first block speaks for the worker."""
        workers = range(len(sync.starts))
        generator = GroupGenerator(sync.starts, self.grouping(keys, len(workers)))

        async def listen(worker: int) -> None:
            offers, offer = sync.channel(sync.owners[0][worker], REQUESTS, 0, Push | Close), None
            while not isinstance(offer, Close):
                offer, _ = await offers.receive()
                for order in generator.handle(worker, offer):
                    for member in order.members if isinstance(order, Group) else workers:
                        for block, owners in enumerate(sync.owners):
                            sync.channel(owners[member], ORDERS, block).send(order)

        await sync.transport.loop.gather(map(listen, workers))


class GroupGenerator:
    """Forms groups from the workers that have finished a step.

    It prefers the workers that have waited longest, and joins two components when the workers have
    been disconnected for too long. When all have halted, they form one group. It does no I/O.
    """

    def __init__(self, start: Sequence[int], grouping: GroupSettings) -> None:
        """`start` is each worker's count of steps so far."""
        workers = len(start)
        self._size = grouping.size
        self._components = ConnectedComponents(workers, grouping.patience)
        self._offers: list[deque[Push | Close]] = [deque() for _ in range(workers)]
        self._order = list(range(workers))
        """Those who were in a group longest ago come first."""
        self._steps, self._formed = list(start), 0
        self._are_level = False
        """Whether the latest group was that of all workers at a halt."""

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
        active = [worker for worker in self._order if worker not in resting]
        if not active:  # One group of all, so that they halt on the same weights.
            halted = any(isinstance(offers[0], Push) for offers in self._offers)
            return list(resting) if halted or not self._are_level else []
        ready = [worker for worker in active if self._offers[worker]]
        if ready and self._components.must_join(active):
            distant = [worker for worker in ready if self._components.apart([ready[0], worker])]
            ready = list(dict.fromkeys([ready[0], distant[0], *ready])) if distant else []
        return sorted(ready[: self._size]) if len(ready) >= min(self._size, len(active)) else []

    def _form(self, members: list[int]) -> Group:
        resting = self._resting()
        self._components.note(members, [worker for worker in self._order if worker not in resting])
        for worker in members:
            if isinstance(offer := self._offers[worker][0], Push):
                self._steps[worker] = offer.last
                self._offers[worker].popleft()
            self._order.remove(worker)
            self._order.append(worker)
        self._formed, self._are_level = self._formed + 1, len(resting) == len(self._steps)
        return Group(self._formed, tuple(members), tuple(self._steps[n] for n in members), resting)


class GroupLink(PeerLink):
    """Adds each update to the worker's own weights, and averages those with its group's."""

    def __init__(self, sync: SyncContext, local: LocalBlock) -> None:
        super().__init__(sync, local)
        self._updates: Queue[Array] = Queue()
        self._averaging = False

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
            self._sync.channel(COORDINATOR, REQUESTS).send(offer)

    def _snapshot(self) -> Snapshot:
        sees = tuple(self._steps * (n == self._worker) for n in range(len(self._owners)))
        return Snapshot(sees, self._steps + self._rule.delay)

    async def _combine(self) -> None:
        transport, log, index = self._sync.transport, self._sync.log, self._block.index
        orders = self._sync.channel(COORDINATOR, ORDERS, index, Group | Finish)
        while isinstance(group := (await orders.receive())[0], Group):
            self._averaging = True
            # A new buffer: the replica may still need the update, for a minibatch in flight.
            values = self._sync.device.lease(self._block.size, self._block.dtype)
            if stepped := group.steps[group.members.index(self._worker)] > self._steps:
                np.add(self.values, await self._updates.get(), out=values)
            else:
                values[...] = self.values
            members = self._group.subgroup(group.members)
            algorithm = await members.run("all_reduce", values, values)
            values /= members.size
            formed = (group.number, group.members, group.steps, group.resting)
            log.record(Averaging(transport.rank, index, *formed, algorithm, hosts_of(members)))
            if stepped:
                self._advance(values)
            self.values, self._averaging = values, False
            self._changed.notify()
            if len(group.resting) == len(self._owners):
                self._publish(group.steps, quiescent=True)
