"""A worker's way to the global weights of one block: through servers, or by all-reduce."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from hetps._collectives.call import Call, agree_on
from hetps._collectives.collective import Team
from hetps._collectives.executor import execute
from hetps._collectives.operands import form_of
from hetps._collectives.registry import plan_for
from hetps._devices import Array
from hetps._layout import Block, Segment
from hetps._record import Addition
from hetps._server.messages import Close, Publication, Pull, Push, Snapshot
from hetps._server.service import EVALUATOR, Service, Step
from hetps._transport.base import Topic, Transport
from hetps._transport.channel import Channel
from hetps._transport.loop import Queue, Signal

H = TypeVar("H", Snapshot, Publication)


class Link(ABC):
    """No call waits. Each pull is answered later, in order, in `answers`."""

    def __init__(self, service: Service, block: Block, changed: Signal) -> None:
        self._service, self._block, self._changed = service, block, changed
        self.unanswered: deque[int] = deque()
        """The minibatches of the pulls that are on their way or held."""
        self.answers: deque[tuple[Snapshot, Array]] = deque()
        self._pulls: Queue[bool] = Queue()

    @abstractmethod
    def push(self, push: Push, update: Array) -> None: ...

    def pull(self, minibatch: int) -> None:
        self.unanswered.append(minibatch)
        self._pulls.put(True)

    def close(self) -> None:
        self._pulls.put(False)

    @abstractmethod
    async def _answer(self) -> tuple[Snapshot, Array]: ...

    async def run(self) -> None:
        """Returns once the link is closed and no pull is left."""
        while await self._pulls.get():
            self.answers.append(await self._answer())
            self.unanswered.popleft()
            self._changed.notify()


class ServerLink(Link):
    def __init__(
        self, service: Service, block: Block, changed: Signal, segments: Sequence[Segment]
    ) -> None:
        super().__init__(service, block, changed)
        self._segments = segments
        self._requests: list[Channel[None]] = [
            Channel(service.transport, s.rank, Topic.REQUEST, block.index) for s in segments
        ]

    def push(self, push: Push, update: Array) -> None:
        for server, segment in zip(self._requests, self._segments, strict=True):
            server.send(push, update[segment.span])

    def pull(self, minibatch: int) -> None:
        super().pull(minibatch)
        self._requests[0].send(Pull(minibatch))

    def close(self) -> None:
        super().close()
        for server in self._requests:
            server.send(Close())

    async def _answer(self) -> tuple[Snapshot, Array]:
        return await assemble(self._service, self._block, self._segments, Topic.SNAPSHOT, Snapshot)


async def assemble(
    service: Service, block: Block, segments: Sequence[Segment], topic: Topic, kind: type[H]
) -> tuple[H, Array]:
    """The next weights that the holders of a block's segments send on `topic`."""
    transport, values = service.transport, service.device.lease(block.size, block.dtype)
    channels: list[Channel[H]] = [
        Channel(transport, segment.rank, topic, block.index, kind) for segment in segments
    ]
    headers = await transport.loop.gather(
        channel.receive_into(values[segment.span])
        for channel, segment in zip(channels, segments, strict=True)
    )
    assert all(header == headers[0] for header in headers), "a block's servers obey one gate"
    return headers[0], values


class AllReduceLink(Link):
    """`bsp` without a server: the block's owners sum their gradients, and each takes the step."""

    def __init__(
        self, service: Service, block: Block, changed: Signal, values: Array, step: Step
    ) -> None:
        super().__init__(service, block, changed)
        self._values, self._step, self._steps = values, step, 0
        self._owners = service.owners[block.index]
        self._gradients: Queue[tuple[Push, Array] | None] = Queue()
        self._snapshots: Queue[tuple[Snapshot, Array]] = Queue()
        self._take_snapshot()

    async def run(self) -> None:
        await self._service.transport.loop.gather([super().run(), self._combine()])

    def push(self, push: Push, update: Array) -> None:
        self._gradients.put((push, update))

    def close(self) -> None:
        super().close()
        self._gradients.put(None)

    async def _answer(self) -> tuple[Snapshot, Array]:
        return await self._snapshots.get()

    async def _combine(self) -> None:
        transport, log, every = (
            self._service.transport,
            self._service.log,
            self._service.publish_every,
        )
        unpublished = False
        while item := await self._gradients.get():
            push, gradient = item
            await sum_among(transport, self._owners, gradient, self._block.index)
            start = transport.loop.now()
            update = self._step(gradient, self._values, push.last)
            self._values = np.add(self._values, update, out=update)
            self._steps += 1
            workers = tuple(range(len(self._owners)))
            log.record(Addition(transport.rank, self._block.index, workers, push.first, push.last))
            log.trace("update", start, push.last)
            self._take_snapshot()
            if every and self._steps % every == 0:
                self._publish(at_rest=False)
            if push.halt:
                self._publish(at_rest=True)
            unpublished = not push.halt
        if unpublished:
            self._publish(at_rest=True)

    def _sees(self) -> tuple[int, ...]:
        return (self._steps,) * len(self._owners)

    def _take_snapshot(self) -> None:
        serves_until = self._service.rule.last_served_by(self._steps)
        self._snapshots.put((Snapshot(self._sees(), serves_until), self._values))

    def _publish(self, at_rest: bool) -> None:
        transport = self._service.transport
        if transport.rank == self._owners[0]:
            channel: Channel[None] = Channel(
                transport, EVALUATOR, Topic.PUBLICATION, self._block.index
            )
            channel.send(Publication(self._sees(), at_rest), self._values)


async def sum_among(
    transport: Transport, ranks: Sequence[int], values: Array, conversation: int
) -> None:
    team = Team(ranks.index(transport.rank), len(ranks), 0, (0,) * len(ranks))
    summing = Call("all_reduce", "sum", x=form_of(values))
    task = agree_on(summing, team).task
    plan = plan_for(task.collective, "ring", team)
    await execute(plan, task, transport, values, values, ranks, conversation)
