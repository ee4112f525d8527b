"""Links, which connect a worker's replica of a block to the servers or to the other workers."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from itertools import starmap, zip_longest
from typing import NamedTuple, TypeVar

from hetps._comm.group import ProcessGroup
from hetps._comm.transport.base import Topic
from hetps._comm.transport.loans import Lender
from hetps._comm.transport.loop import Queue, Signal
from hetps._core.devices import Array, to_host
from hetps._model.layout import Block, Segment
from hetps._sync import messages
from hetps._sync.compression import Compressor, SegmentCodec
from hetps._sync.context import COORDINATOR, SyncContext
from hetps._sync.messages import Close, Publication, Pull, Push, Snapshot
from hetps._sync.updates import CombinedStep

H = TypeVar("H", Snapshot, Publication)


class LocalBlock(NamedTuple):
    """A block on a worker's rank, with all that a sync mode may need to make its link."""

    block: Block
    changed: Signal
    """To be notified when new weights have arrived."""
    segments: Sequence[Segment]
    """Where the servers keep it, if there are any."""
    stepped: Sequence[Segment]
    """Under `bsp`, who takes the optimizer's step for which part of it."""
    owners: ProcessGroup | None
    """Without servers: the ranks that have it in each worker."""
    make_weights: Callable[[], Array]
    make_step: Callable[[], CombinedStep] | None = None
    compressor: Compressor | None = None


class Link(ABC):
    """Carries one worker's pushes and pulls for one block.

    No call blocks. While `run` is running, pulls are answered in order, into `answers`.
    """

    overlaps = False
    """Whether it gains from hearing of gradients early, through `announce`."""

    def __init__(self, sync: SyncContext, block: Block, changed: Signal) -> None:
        self._sync, self._block, self._changed = sync, block, changed
        self.unanswered: deque[int] = deque()
        """The minibatches of the pulls that are on their way or held."""
        self.answers: deque[tuple[Snapshot, Array]] = deque()
        self._pulls: Queue[bool] = Queue()
        self.bytes_pushed = self.bytes_pulled = 0
        """To servers, and from them."""

    @property
    def settled(self) -> bool:
        """For a worker that has halted: whether no more weights will arrive until it goes on."""
        return not (self._sync.rule.lockstep and self.unanswered)

    def announce(self, minibatch: int, gradient: Array) -> None:  # noqa: B027
        """Tells of the array that this minibatch will push, while its backward pass goes on."""

    @abstractmethod
    def push(self, push: Push, *arrays: Array) -> None:
        """Sends the update, and for `optimizer.custom` the weights that it was computed on."""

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
    """Pushes to, and pulls from, the parameter servers that hold the block's segments."""

    def __init__(
        self,
        sync: SyncContext,
        block: Block,
        changed: Signal,
        segments: Sequence[Segment],
        compressor: Compressor | None = None,
    ) -> None:
        super().__init__(sync, block, changed)
        self._segments, self._compressor = segments, compressor
        self._requests = [
            Lender(sync.transport, sync.device, each.rank, messages.REQUESTS, block.index)
            for each in segments
        ]

    async def run(self) -> None:
        await super().run()
        await self.settle()

    async def settle(self, most: int = 0) -> None:
        """Waits until no server of this host has more than `most` of the pushes left to read."""
        for server in self._requests:
            await server.settle(most)

    def push(self, push: Push, *arrays: Array) -> None:
        if self._compressor:
            parts = [[payload] for payload in self._compressor.encode(arrays[0])]
        else:
            parts = [[array[segment.span] for array in arrays] for segment in self._segments]
        for server, own in zip(self._requests, parts, strict=True):
            server.send(push, *own)
            self.bytes_pushed += sum(each.nbytes for each in own)

    def pull(self, minibatch: int) -> None:
        super().pull(minibatch)
        self._requests[0].send(Pull(minibatch))

    def close(self) -> None:
        super().close()
        for server in self._requests:
            server.send(Close())

    async def _answer(self) -> tuple[Snapshot, Array]:
        codecs = self._compressor.pulls if self._compressor else ()
        where = (self._block, self._segments, messages.SNAPSHOTS)
        snapshot, values, nbytes = await assemble(self._sync, *where, Snapshot, codecs)
        self.bytes_pulled += nbytes
        return snapshot, values


async def assemble(
    sync: SyncContext,
    block: Block,
    segments: Sequence[Segment],
    topic: Topic,
    kind: type[H],
    codecs: Sequence[SegmentCodec] = (),
) -> tuple[H, Array, int]:
    """Receives a block's next weights on `topic`, one segment from each of its holders.

    It also returns the bytes that they took. `codecs` are the segments', if they are compressed.
    """
    values = sync.device.lease(block.size, block.dtype)

    async def receive(segment: Segment, codec: SegmentCodec | None) -> tuple[H, int]:
        channel, own = sync.channel(segment.rank, topic, block.index, kind), values[segment.span]
        if not codec:
            return await channel.receive_into(own), own.nbytes
        header, (payload,) = await channel.receive(sync.host.empty)
        codec.decode(payload, own)
        return header, payload.nbytes

    parts = await sync.transport.loop.gather(starmap(receive, zip_longest(segments, codecs)))
    assert all(header == parts[0][0] for header, _ in parts), "a block's servers share a controller"
    return parts[0][0], values, sum(nbytes for _, nbytes in parts)


class PeerLink(Link):
    """A link without servers: each worker keeps weights, and combines them with the others'."""

    def __init__(self, sync: SyncContext, local: LocalBlock) -> None:
        super().__init__(sync, local.block, local.changed)
        assert local.owners
        # In a lease, so that the first version's memory serves a later one.
        self._group, self.values = local.owners, sync.device.leased_copy(local.make_weights())
        self._owners = sync.owners[local.block.index]
        self._worker = self._owners.index(sync.transport.rank)
        self._steps = sync.starts[self._worker]
        self._rule = sync.rule_for(local.block.index, self._worker)
        self._snapshots: Queue[tuple[Snapshot, Array]] = Queue()
        self._snapshots.put((self._snapshot(), self.values))

    async def run(self) -> None:
        await self._sync.transport.loop.gather([super().run(), self._combine()])

    async def _answer(self) -> tuple[Snapshot, Array]:
        return await self._snapshots.get()

    @abstractmethod
    async def _combine(self) -> None: ...

    @abstractmethod
    def _snapshot(self) -> Snapshot: ...

    def _advance(self, values: Array) -> None:
        self.values, self._steps = values, self._steps + 1
        self._snapshots.put((self._snapshot(), values))
        if (every := self._sync.publish_every) and self._steps % every == 0:
            self._publish((self._steps,) * len(self._owners), quiescent=False)

    def _publish(self, sees: tuple[int, ...], quiescent: bool) -> None:
        if self._worker == 0 and self._sync.publish_every:
            channel = self._sync.channel(COORDINATOR, messages.PUBLICATIONS, self._block.index)
            channel.send(Publication(sees, quiescent), to_host(self.values))
