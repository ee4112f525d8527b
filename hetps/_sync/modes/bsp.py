"""The mode "bsp": each round's gradients are summed, and the optimizer steps once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from hetps._comm.group import ProcessGroup
from hetps._comm.transport.loop import Future, Queue
from hetps._core.devices import Array
from hetps._formats.job import SyncConfig
from hetps._sync.context import SyncContext
from hetps._sync.links import Link, LocalBlock, PeerLink
from hetps._sync.messages import ORDERS, GradientInfo, Push, Snapshot, pooled
from hetps._sync.modes.base import SyncMode
from hetps._sync.record import Addition, hosts_of
from hetps._sync.staleness import Staleness


class Bsp(SyncMode):
    """Bulk synchronous parallel, by all-reduce as in DDP, or on servers."""

    needs_server = False

    def rule(self, keys: SyncConfig, in_flight: int, delay: int) -> Staleness:
        return Staleness(delay, 1, 0, combined=True)

    def default_in_flight(self, stages: int) -> int:
        return 1

    def links(self, sync: SyncContext, blocks: Sequence[LocalBlock]) -> list[Link]:
        by_group = defaultdict(list)
        for local in blocks:
            if not local.owners:
                return super().links(sync, blocks)
            by_group[local.owners].append(local)
        reducers = {group: Reducer(sync, group, own) for group, own in by_group.items()}
        return [AllReduceLink(sync, each, reducers[each.owners]) for each in blocks if each.owners]


class _Bucket(NamedTuple):
    """One block's part in a round."""

    push: Push
    gradient: Array
    weights: Array
    done: Future[str]


class Reducer:
    """All-reduces the blocks that one process group owns, and steps between the two halves.

    So each owner steps, and has the optimizer's state for, only its own segment of each block. As
    in DDP, a block is a bucket. All ranks take the last layers' bucket first, so a rank may begin
    on it while its backward pass goes on.
    """

    def __init__(self, sync: SyncContext, group: ProcessGroup, blocks: list[LocalBlock]) -> None:
        self._sync, self._group = sync, group
        self._order = sorted((each.block.index for each in blocks), reverse=True)
        self._steps = {each.block.index: each.make_step() for each in blocks if each.make_step}
        self._spans = {each.block.index: [s.span for s in each.stepped] for each in blocks}
        first = self._order[0]
        peers = (rank for rank in sync.owners[first] if rank != sync.transport.rank)
        self._peers = [sync.channel(rank, ORDERS, first, list[GradientInfo]) for rank in peers]
        self.overlaps = group.overlaps and len(blocks) > 1
        self._round, self._begun = sync.starts[0] + 1, 0
        self._ready: dict[int, Array] = {}
        self._pushed: dict[int, _Bucket] = {}

    def begin(self, block: int, round_: int, gradient: Array) -> None:
        """Takes note of a gradient that will be pushed as it is."""
        if round_ == self._round:  # Otherwise the group is still busy with an earlier round.
            self._ready[block] = gradient
        # Nothing is left to hide the last one behind.
        for index in self._order[self._begun : -1]:
            ready = self._ready.get(index)
            if ready is None or not self._group.start_reducing(ready, self._spans[index]):
                break
            self._begun += 1

    def reduce(self, block: int, push: Push, gradient: Array, weights: Array) -> Future[str]:
        """Turns `gradient` into the new weights. The result is the algorithm of the sum."""
        self._pushed[block] = bucket = _Bucket(push, gradient, weights, Future())
        if len(self._pushed) == len(self._order):
            self._sync.transport.loop.spawn(self._run([*map(self._pushed.pop, self._order)]))
        return bucket.done

    async def _run(self, buckets: list[_Bucket]) -> None:
        loop, mine = self._sync.transport.loop, [each.push.gradient for each in buckets]
        for peer in self._peers:
            peer.send(mine)

        async def step(spans: list[slice]) -> None:
            theirs = [(await peer.receive())[0] for peer in self._peers]
            infos, start = map(pooled, zip(mine, *theirs, strict=True)), self._sync.log.begin()
            # Side by side, since clipping waits for the norm of them all.
            await loop.gather(
                self._steps[index](each.gradient[own], info, each.weights[own], self._round)
                for index, each, info, own in zip(self._order, buckets, infos, spans, strict=True)
            )
            self._sync.log.trace("update", start, self._round)

        gradients, spans = [b.gradient for b in buckets], [self._spans[n] for n in self._order]
        algorithms = await self._group.reduce_step_gather(gradients, spans, step)
        self._round, self._begun, self._ready = self._round + 1, 0, {}
        for bucket, algorithm in zip(buckets, algorithms, strict=True):
            bucket.done.set(algorithm)


class AllReduceLink(PeerLink):
    """Passes a block's gradients to its `Reducer`, and records and publishes the results."""

    def __init__(self, sync: SyncContext, local: LocalBlock, reducer: Reducer) -> None:
        super().__init__(sync, local)
        self._reducer, self.overlaps = reducer, reducer.overlaps
        self._gradients: Queue[tuple[Push, Array] | None] = Queue()

    def announce(self, minibatch: int, gradient: Array) -> None:
        if self.overlaps:
            self._reducer.begin(self._block.index, minibatch, gradient)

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
        while item := await self._gradients.get():
            push, gradient = item
            algorithm = await self._reducer.reduce(index, push, gradient, self.values)
            self._advance(gradient)
            entry = Addition(me, index, workers, push.first, push.last, algorithm, hosts)
            self._sync.log.record(entry)
            if push.halt:
                self._publish(self._snapshot().sees, quiescent=True)
            unpublished = not push.halt
        if unpublished:
            self._publish(self._snapshot().sees, quiescent=True)
