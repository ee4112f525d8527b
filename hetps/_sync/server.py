"""The parameter server: one `ServerShard` for each segment of a block that a rank holds."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hetps._comm.transport.base import Topic
from hetps._comm.transport.channel import Channel
from hetps._comm.transport.loans import Borrower
from hetps._comm.transport.loop import Queue
from hetps._core.devices import Array, to_host
from hetps._formats import trace
from hetps._model.costs import ADD, OpCost
from hetps._model.layout import Block, Segment
from hetps._sync import messages
from hetps._sync.compression import DECODE, ENCODE, SegmentCodec
from hetps._sync.context import COORDINATOR, SyncContext
from hetps._sync.controller import StalenessController
from hetps._sync.hooks import Corrector, Policy
from hetps._sync.messages import Answer, Apply, Close, Finish, GradientInfo, Order, Push, Request
from hetps._sync.record import Addition

_Received = tuple[Push, Sequence[Array], bool]
"""A push, its arrays, and whether they are borrowed."""


class ShardHooks(NamedTuple):
    """What a shard does besides adding pushes to its weights."""

    stepper: Callable[[Array, GradientInfo, Array, int], Awaitable[Array]] | None = None
    """With this, the weights change once per round. It takes the arguments of a `CombinedStep`."""
    corrector: Corrector | None = None
    policy: Policy | None = None


class ServerShard:
    """Holds one segment of a block's global weights, applies pushes to it and answers pulls.

    The block's first server runs the `StalenessController`, and forwards its orders to the others.
    A worker on the same host only lends its push. Weights that may still be on their way to a
    worker are never changed: the sum then goes into the buffer that the push came in, or a new one.
    """

    def __init__(
        self,
        sync: SyncContext,
        block: int,
        servers: list[int],
        values: Array,
        hooks: ShardHooks,
        codec: SegmentCodec | None,
    ) -> None:
        self._sync, self.block, self._hooks, self._codec = sync, block, hooks, codec
        self._payload: Array | None = None
        """The compressed weights, once a pull has asked for them."""
        self._servers, self._owners = servers, sync.owners[block]
        self.values, self._was_sent = values, True
        self.sees = sync.starts
        self._gradient: Array | None = None
        self._infos: list[GradientInfo] = []
        self._workers: list[Borrower[Request]] = [
            Borrower(sync.transport, rank, messages.REQUESTS, block, Request)
            for rank in self._owners
        ]
        self._pushes: list[Queue[_Received]] = [Queue() for _ in self._owners]
        self._orders: Queue[Order] = Queue()
        self._controller: StalenessController | None = None
        if sync.transport.rank == self._servers[0]:
            delays = sync.delays[block] if sync.delays else None
            self._controller = StalenessController(
                sync.rule, self.sees, sync.publish_every, delays, hooks.policy
            )

    def laggards(self) -> list[int]:
        """The ranks that the block is waiting for. Only the shard with the controller knows."""
        workers = self._controller.laggards() if self._controller else []
        return [self._owners[worker] for worker in workers]

    async def run(self) -> None:
        """Returns when every worker has closed."""
        listening = [self._listen(worker) for worker in range(len(self.sees))]
        following = [] if self._controller else [self._follow()]
        await self._sync.transport.loop.gather([*listening, self._execute(), *following])

    async def _listen(self, worker: int) -> None:
        followers = [self._channel(rank, messages.ORDERS) for rank in self._servers[1:]]
        request = None
        while not isinstance(request, Close):
            request, arrays, borrowed = await self._workers[worker].receive(self._allocate)
            if isinstance(request, Push):
                self._pushes[worker].put((request, arrays, borrowed))
            for order in self._controller.handle(worker, request) if self._controller else ():
                self._orders.put(order)
                for follower in followers:
                    follower.send(order)

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        # A payload's length may vary, and a pool would keep a buffer of each.
        return (self._sync.host.empty if self._codec else self._sync.device.lease)(shape[0], dtype)

    async def _follow(self) -> None:
        orders, order = self._channel(self._servers[0], messages.ORDERS, Order), None
        while not isinstance(order, Finish):
            order, _ = await orders.receive()
            self._orders.put(order)

    async def _execute(self) -> None:
        while not isinstance(order := await self._orders.get(), Finish):
            if isinstance(order, Apply):
                await self._apply(order, await self._pushes[order.worker].get())
                continue
            self._was_sent = True
            if isinstance(order, Answer):
                snapshot = messages.Snapshot(tuple(self.sees), order.serves_until, order.bound)
                owner = self._owners[order.worker]
                self._channel(owner, messages.SNAPSHOTS).send(snapshot, await self._as_pulled())
            else:
                header = messages.Publication(tuple(self.sees), order.quiescent)
                self._channel(COORDINATOR, messages.PUBLICATIONS).send(header, to_host(self.values))

    async def _as_pulled(self) -> Array:
        if not (self._codec and self._codec.takes_pulls):
            return self.values
        if self._payload is None:
            self._payload = await self._compute(partial(self._codec.encode, self.values), ENCODE)
        return self._payload

    async def _apply(self, order: Apply, received: _Received) -> None:
        (push, arrays, borrowed), worker, self._payload = received, order.worker, None
        transport, log, device = self._sync.transport, self._sync.log, self._sync.device
        stepper, correct, _ = self._hooks
        start, update = log.begin(), arrays[0]
        if codec := self._codec:
            update = device.lease(codec.size, codec.dtype)
            await self._compute(partial(codec.decode, arrays[0], update), DECODE)

        def spare() -> Array:
            return device.lease(update.size, update.dtype) if borrowed else update

        if stepper:
            if push.share != 1 or (borrowed and self._gradient is None):
                update = await self._compute(partial(np.multiply, update, push.share, spare()), 2)
            if self._gradient is None:
                self._gradient = update
            else:
                await self._add(self._gradient, update, self._gradient)
            self._infos.append(push.gradient)
            if order.ends_round:
                info = messages.pooled(self._infos)
                self.values = await stepper(self._gradient, info, self.values, push.last)
                self._gradient, self._infos = None, []
        elif correct:  # The user's function may keep the weights that it is shown.
            step = correct((update, self.values, arrays[1]), self.sees, worker, push)
            self.values = await self._add(self.values, step, update)
        else:
            total = spare() if self._was_sent else self.values
            self.values, self._was_sent = await self._add(self.values, update, total), False
        if borrowed:
            self._workers[worker].give_back()
        self.sees[worker] += push.last - push.first + 1
        log.record(Addition(transport.rank, self.block, (worker,), push.first, push.last))
        log.trace(trace.SERVE, start)

    async def _add(self, one: Array, other: Array, out: Array) -> Array:
        return await self._compute(lambda: np.add(one, other, out=out), ADD)

    async def _compute(self, work: Callable[[], Array], traffic: int) -> Array:
        """`traffic` is in multiples of the segment."""
        cost = OpCost(traffic=traffic * self.values.nbytes)
        return await self._sync.processor.compute(work, cost)

    def _channel(self, peer: int, topic: Topic, incoming: object = None) -> Channel[Any]:
        return Channel(self._sync.transport, peer, topic, self.block, incoming)


def shards_of(
    sync: SyncContext,
    blocks: Sequence[Block],
    segments: Sequence[Sequence[Segment]],
    starting_weights: Callable[[Block, slice], Array],
    hooks: Callable[[Block], ShardHooks] = lambda block: ShardHooks(),
) -> list[ServerShard]:
    """Makes the shards that this rank holds."""
    shards = []
    for block, parts in zip(blocks, segments, strict=True):
        if sync.transport.rank in (servers := [part.rank for part in parts]):
            span = parts[servers.index(sync.transport.rank)].span
            codec = None if sync.compress == "none" else SegmentCodec(sync.compress, block, span)
            values = starting_weights(block, span)
            shards.append(ServerShard(sync, block.index, servers, values, hooks(block), codec))
    return shards
