"""One server's part of one block."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hetps import _trace
from hetps._costs import ADD, Effort
from hetps._devices import Array, to_host
from hetps._layout import Block, Segment
from hetps._record import Addition
from hetps._server.gate import Gate
from hetps._server.hooks import Corrector, Policy
from hetps._server.messages import (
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
from hetps._server.service import EVALUATOR, Service, Stepper
from hetps._transport.base import Topic
from hetps._transport.channel import Channel
from hetps._transport.loop import Queue


class Extras(NamedTuple):
    stepper: Stepper | None = None
    """With this, pushes are gradients, and the weights change once per round."""
    corrector: Corrector | None = None
    policy: Policy | None = None


class Shard:
    """Carries out the orders of the block's gate, which the block's first server runs.

    Weights are never changed in place. Each sum goes into the buffer that the push came in,
    so a snapshot that is still on its way needs no copy.
    """

    def __init__(
        self,
        service: Service,
        block: int,
        segments: Sequence[Segment],
        values: Array,
        extras: Extras,
    ) -> None:
        self._service, self.block, self._extras = service, block, extras
        self._servers = [segment.rank for segment in segments]
        self._owners = service.owners[block]
        self.values = values
        self.sees = service.starts
        self._gradient: Array | None = None
        self._infos: list[GradientInfo] = []
        self._pushes: list[Queue[tuple[Push, Sequence[Array]]]] = [Queue() for _ in self._owners]
        self._orders: Queue[Order] = Queue()
        leads = service.transport.rank == self._servers[0]
        delays = service.delays[block] if service.delays else None
        self._gate = (
            Gate(service.rule, self.sees, service.publish_every, delays, extras.policy)
            if leads
            else None
        )

    def laggards(self) -> list[int]:
        """The ranks whose turn it is, if this shard has the gate."""
        return [self._owners[worker] for worker in self._gate.laggards()] if self._gate else []

    async def run(self) -> None:
        """Returns when every worker has closed."""
        listening = [self._listen(worker) for worker in range(len(self.sees))]
        following = [] if self._gate else [self._follow()]
        await self._service.transport.loop.gather([*listening, self._obey(), *following])

    async def _listen(self, worker: int) -> None:
        requests: Channel[Request] = self._channel(self._owners[worker], Topic.REQUEST, Request)
        followers = [self._channel(rank, Topic.ORDER) for rank in self._servers[1:]]
        request = None
        while not isinstance(request, Close):
            request, arrays = await requests.receive(self._service.lease)
            if isinstance(request, Push):
                self._pushes[worker].put((request, arrays))
            for order in self._gate.handle(worker, request) if self._gate else ():
                self._orders.put(order)
                for follower in followers:
                    follower.send(order)

    async def _follow(self) -> None:
        orders: Channel[Order] = self._channel(self._servers[0], Topic.ORDER, Order)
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
                self._channel(self._owners[order.worker], Topic.SNAPSHOT).send(
                    snapshot, self.values
                )
            else:
                publication = Publication(tuple(self.sees), order.at_rest)
                self._channel(EVALUATOR, Topic.PUBLICATION).send(publication, to_host(self.values))

    async def _apply(self, worker: int, push: Push, arrays: Sequence[Array]) -> None:
        transport, log, (stepper, correct, _) = (
            self._service.transport,
            self._service.log,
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
        log.trace(_trace.SERVE, start)

    async def _add(self, one: Array, other: Array, out: Array) -> Array:
        effort = Effort(traffic=ADD * out.nbytes)
        return await self._service.transport.compute(lambda: np.add(one, other, out=out), effort)

    def _channel(self, peer: int, topic: Topic, incoming: object = None) -> Channel[Any]:
        return Channel(self._service.transport, peer, topic, self.block, incoming)


def shards_of(
    service: Service,
    blocks: Sequence[Block],
    segments: Sequence[Sequence[Segment]],
    starting_weights: Callable[[Block, slice], Array],
    extras: Callable[[Block], Extras] = lambda block: Extras(),
) -> list[Shard]:
    """The shards that this rank holds."""
    return [
        Shard(service, block.index, held, starting_weights(block, part.span), extras(block))
        for block, held in zip(blocks, segments, strict=True)
        for part in held
        if part.rank == service.transport.rank
    ]
