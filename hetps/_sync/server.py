"""One server's part of one block."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hetps._comm.transport.base import Topic
from hetps._comm.transport.channel import Channel
from hetps._comm.transport.loop import Queue
from hetps._core.devices import Array, to_host
from hetps._formats import trace
from hetps._model.costs import ADD, OpCost
from hetps._model.layout import Block, Segment
from hetps._sync.context import COORDINATOR, SyncContext
from hetps._sync.controller import StalenessController
from hetps._sync.hooks import Corrector, Policy
from hetps._sync.messages import (
    ORDERS,
    PUBLICATIONS,
    REQUESTS,
    SNAPSHOTS,
    Answer,
    Apply,
    Close,
    Finish,
    GradientInfo,
    Order,
    Publication,
    Push,
    Request,
    Snapshot,
    pooled,
)
from hetps._sync.record import Addition
from hetps._sync.step import CombinedStep


class ShardHooks(NamedTuple):
    stepper: CombinedStep | None = None
    """With this, pushes are gradients, and the weights change once per round."""
    corrector: Corrector | None = None
    policy: Policy | None = None


class ServerShard:
    """Carries out the orders of the block's gate, which the block's first server runs.

    Weights are never changed in place. Each sum goes into the buffer that the push came in,
    so a snapshot that is still on its way needs no copy.
    """

    def __init__(
        self,
        sync: SyncContext,
        block: int,
        segments: Sequence[Segment],
        values: Array,
        extras: ShardHooks,
    ) -> None:
        self._sync, self.block, self._extras = sync, block, extras
        self._servers = [segment.rank for segment in segments]
        self._owners = sync.owners[block]
        self.values = values
        self.sees = sync.starts
        self._gradient: Array | None = None
        self._infos: list[GradientInfo] = []
        self._pushes: list[Queue[tuple[Push, Sequence[Array]]]] = [Queue() for _ in self._owners]
        self._orders: Queue[Order] = Queue()
        leads = sync.transport.rank == self._servers[0]
        delays = sync.delays[block] if sync.delays else None
        self._controller = (
            StalenessController(sync.rule, self.sees, sync.publish_every, delays, extras.policy)
            if leads
            else None
        )

    def laggards(self) -> list[int]:
        """The ranks whose turn it is, if this shard has the gate."""
        return (
            [self._owners[worker] for worker in self._controller.laggards()]
            if self._controller
            else []
        )

    async def run(self) -> None:
        """Returns when every worker has closed."""
        listening = [self._listen(worker) for worker in range(len(self.sees))]
        following = [] if self._controller else [self._follow()]
        await self._sync.transport.loop.gather([*listening, self._obey(), *following])

    async def _listen(self, worker: int) -> None:
        requests: Channel[Request] = self._channel(self._owners[worker], REQUESTS, Request)
        followers = [self._channel(rank, ORDERS) for rank in self._servers[1:]]
        request = None
        while not isinstance(request, Close):
            request, arrays = await requests.receive(self._sync.lease)
            if isinstance(request, Push):
                self._pushes[worker].put((request, arrays))
            for order in self._controller.handle(worker, request) if self._controller else ():
                self._orders.put(order)
                for follower in followers:
                    follower.send(order)

    async def _follow(self) -> None:
        orders: Channel[Order] = self._channel(self._servers[0], ORDERS, Order)
        order = None
        while not isinstance(order, Finish):
            order, _ = await orders.receive()
            self._orders.put(order)

    async def _obey(self) -> None:
        while not isinstance(order := await self._orders.get(), Finish):
            if isinstance(order, Apply):
                await self._apply(order.worker, *await self._pushes[order.worker].get())
            elif isinstance(order, Answer):
                snapshot = Snapshot(tuple(self.sees), order.serves_until, order.bound)
                self._channel(self._owners[order.worker], SNAPSHOTS).send(snapshot, self.values)
            else:
                publication = Publication(tuple(self.sees), order.at_rest)
                self._channel(COORDINATOR, PUBLICATIONS).send(publication, to_host(self.values))

    async def _apply(self, worker: int, push: Push, arrays: Sequence[Array]) -> None:
        transport, log, (stepper, correct, _) = (
            self._sync.transport,
            self._sync.log,
            self._extras,
        )
        start, update = transport.loop.now(), arrays[0]
        if stepper:
            if self._gradient is not None:
                await self._add(self._gradient, update, update)
            self._gradient = update
            self._infos.append(push.gradient)
            if worker == len(self.sees) - 1:
                self.values = await stepper(update, pooled(self._infos), self.values, push.last)
                self._gradient, self._infos = None, []
        else:
            step = update
            if correct:
                step = correct(
                    (update, self.values, arrays[1]), self.sees, push.sees, worker, push.last
                )
            self.values = await self._add(self.values, step, update)
        self.sees[worker] += push.last - push.first + 1
        log.record(Addition(transport.rank, self.block, (worker,), push.first, push.last))
        log.trace(trace.SERVE, start)

    async def _add(self, one: Array, other: Array, out: Array) -> Array:
        op_cost = OpCost(traffic=ADD * out.nbytes)
        return await self._sync.processor.compute(lambda: np.add(one, other, out=out), op_cost)

    def _channel(self, peer: int, topic: Topic, incoming: object = None) -> Channel[Any]:
        return Channel(self._sync.transport, peer, topic, self.block, incoming)


def shards_of(
    sync: SyncContext,
    blocks: Sequence[Block],
    segments: Sequence[Sequence[Segment]],
    starting_weights: Callable[[Block, slice], Array],
    extras: Callable[[Block], ShardHooks] = lambda block: ShardHooks(),
) -> list[ServerShard]:
    """The shards that this rank holds."""
    return [
        ServerShard(sync, block.index, held, starting_weights(block, part.span), extras(block))
        for block, held in zip(blocks, segments, strict=True)
        for part in held
        if part.rank == sync.transport.rank
    ]
