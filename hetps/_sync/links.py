"""A worker's way to the global weights of one block: through servers, or by all-reduce."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import TypeVar

from hetps._comm.transport.base import Topic
from hetps._comm.transport.channel import Channel
from hetps._comm.transport.loop import Queue, Signal
from hetps._core.devices import Array, to_host
from hetps._model.layout import Block, Segment
from hetps._sync.context import COORDINATOR, SyncContext
from hetps._sync.messages import (
    PUBLICATIONS,
    REQUESTS,
    SNAPSHOTS,
    Close,
    Publication,
    Pull,
    Push,
    Snapshot,
)

H = TypeVar("H", Snapshot, Publication)


class Link(ABC):
    """No call waits. Each pull is answered later, in order, in `answers`."""

    def __init__(self, sync: SyncContext, block: Block, changed: Signal) -> None:
        self._sync, self._block, self._changed = sync, block, changed
        self.unanswered: deque[int] = deque()
        """The minibatches of the pulls that are on their way or held."""
        self.answers: deque[tuple[Snapshot, Array]] = deque()
        self._pulls: Queue[bool] = Queue()

    @property
    def settled(self) -> bool:
        """Of a worker that has halted: whether nothing more will happen here until it goes on."""
        return not (self._sync.rule.lockstep and self.unanswered)

    @abstractmethod
    def push(self, push: Push, *arrays: Array) -> None:
        """The update, and for a correction also the weights that it was made on."""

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
        self, sync: SyncContext, block: Block, changed: Signal, segments: Sequence[Segment]
    ) -> None:
        super().__init__(sync, block, changed)
        self._segments = segments
        self._requests: list[Channel[None]] = [
            Channel(sync.transport, s.rank, REQUESTS, block.index) for s in segments
        ]

    def push(self, push: Push, *arrays: Array) -> None:
        for server, segment in zip(self._requests, self._segments, strict=True):
            server.send(push, *(array[segment.span] for array in arrays))

    def pull(self, minibatch: int) -> None:
        super().pull(minibatch)
        self._requests[0].send(Pull(minibatch))

    def close(self) -> None:
        super().close()
        for server in self._requests:
            server.send(Close())

    async def _answer(self) -> tuple[Snapshot, Array]:
        return await assemble(self._sync, self._block, self._segments, SNAPSHOTS, Snapshot)


async def assemble(
    sync: SyncContext, block: Block, segments: Sequence[Segment], topic: Topic, kind: type[H]
) -> tuple[H, Array]:
    """The next weights that the holders of a block's segments send on `topic`."""
    transport, values = sync.transport, sync.device.lease(block.size, block.dtype)
    channels: list[Channel[H]] = [
        Channel(transport, segment.rank, topic, block.index, kind) for segment in segments
    ]
    headers = await transport.loop.gather(
        channel.receive_into(values[segment.span])
        for channel, segment in zip(channels, segments, strict=True)
    )
    assert all(header == headers[0] for header in headers), "a block's servers obey one gate"
    return headers[0], values


class PeerLink(Link):
    """Without a server, each of the block's owners keeps weights that it combines with others'."""

    def __init__(self, sync: SyncContext, block: Block, changed: Signal, values: Array) -> None:
        super().__init__(sync, block, changed)
        self._owners, self._values = sync.owners[block.index], values
        self._worker = self._owners.index(sync.transport.rank)
        self._steps = sync.starts[self._worker]
        self._rule = sync.rule_for(block.index, self._worker)
        self._snapshots: Queue[tuple[Snapshot, Array]] = Queue()
        self._snapshots.put((self._snapshot(), values))

    async def run(self) -> None:
        await self._sync.transport.loop.gather([super().run(), self._combine()])

    async def _answer(self) -> tuple[Snapshot, Array]:
        return await self._snapshots.get()

    @abstractmethod
    async def _combine(self) -> None: ...

    @abstractmethod
    def _snapshot(self) -> Snapshot: ...

    def _advance(self, values: Array) -> None:
        self._values, self._steps = values, self._steps + 1
        self._snapshots.put((self._snapshot(), values))
        if (every := self._sync.publish_every) and self._steps % every == 0:
            self._publish((self._steps,) * len(self._owners), at_rest=False)

    def _publish(self, sees: tuple[int, ...], at_rest: bool) -> None:
        if self._worker == 0:
            channel: Channel[None] = Channel(
                self._sync.transport, COORDINATOR, PUBLICATIONS, self._block.index
            )
            channel.send(Publication(sees, at_rest), to_host(self._values))
