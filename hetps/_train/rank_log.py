"""Each rank's trace, record and losses, on their way to the one rank that writes files.

They leave in small batches, so that memory stays flat and hosts need no common file system.
"""

from collections import defaultdict, deque
from collections.abc import Callable

import msgspec
import numpy as np

from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import Channel
from hetps._core.devices import ScalarFuture
from hetps._formats import trace
from hetps._sync import record
from hetps._train.commands import LOGS
from hetps._train.memory_monitor import MemoryMonitor

_BATCH_SECONDS = 0.25
_BATCH_BYTES = 1 << 16


class LossReport(msgspec.Struct, array_like=True):
    worker: int
    minibatch: int
    samples: int
    count: float
    total: float | None
    """The loss times its count, if there were samples and they were computed."""
    seconds: float


class PeakUsage(msgspec.Struct):
    """The most that a stage has kept for minibatches in flight."""

    versions: int = 0
    activations: int = 0
    """In micro-batches, of one chunk each."""
    overflows: int = 0
    """The minibatches that it left out, since float16 overflowed."""


class LogBatch(msgspec.Struct, array_like=True):
    trace: bytearray = msgspec.field(default_factory=bytearray)
    record: bytearray = msgspec.field(default_factory=bytearray)
    losses: list[LossReport] = msgspec.field(default_factory=list)
    position: int | None = None
    """A stage's answer to a pause: the last minibatch that it has started."""
    last: bool = False
    held: PeakUsage | None = None
    spent: dict[str, float] | None = None
    """With the last batch: the seconds of each kind of span in the trace."""
    memory: int | None = None
    """The most bytes that training has added so far."""
    interrupted: bool = False
    """A signal has asked this rank to stop."""


class RankLog:
    def __init__(
        self,
        transport: Transport,
        writer: int,
        monitor: MemoryMonitor | None = None,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> None:
        self._monitor, self._interrupted = monitor, interrupted
        self._rank, self._now = transport.rank, transport.loop.now
        self._channel: Channel[None] = Channel(transport, writer, LOGS)
        self._batch = LogBatch()
        self._losses: deque[tuple[LossReport, list[ScalarFuture]]] = deque()
        self._spent: defaultdict[str, float] = defaultdict(float)
        self.start_clock()

    def start_clock(self, seconds: float = 0.0) -> None:
        self._sent = self._now()
        self._origin = self._sent - seconds

    def seconds(self) -> float:
        return self._now() - self._origin

    def record(self, entry: record.Entry) -> None:
        self._batch.record += record.encode(entry)
        self._send_if_due()

    def trace(self, name: str, start: float, minibatch: int | None = None) -> None:
        span = trace.span(self._rank, name, start - self._origin, self.seconds(), minibatch)
        self._batch.trace += span
        if self._monitor and (nbytes := self._monitor.report()) is not None:
            self._batch.trace += trace.memory(self._rank, self.seconds(), nbytes)
        self._spent[name] += self._now() - start
        self._send_if_due()

    def loss(
        self, worker: int, minibatch: int, samples: int, count: float, parts: list[ScalarFuture]
    ) -> None:
        """Its parts may still be on their way from a GPU. Only a pause or the end awaits them."""
        self._losses.append(
            (LossReport(worker, minibatch, samples, count, None, self.seconds()), parts)
        )

    def watch_memory(self) -> None:
        if self._monitor:
            self._monitor.sample()

    def hold(self, held: PeakUsage) -> None:
        self._batch.held = held

    def send(self, position: int | None = None, last: bool = False) -> None:
        batch, self._batch, self._sent = self._batch, LogBatch(), self._now()
        batch.position, batch.last, batch.spent = position, last, self._spent if last else None
        batch.memory = self._monitor.peak if self._monitor else None
        batch.interrupted = self._interrupted()
        while self._losses and (
            last or position is not None or all(part.arrived() for part in self._losses[0][1])
        ):
            loss, parts = self._losses.popleft()
            loss.total = sum(part.wait() for part in parts) if parts else None
            batch.losses.append(loss)
        self._channel.send(None, np.frombuffer(msgspec.msgpack.encode(batch), np.uint8))

    def _send_if_due(self) -> None:
        full = len(self._batch.trace) + len(self._batch.record) > _BATCH_BYTES
        if full or self._now() - self._sent > _BATCH_SECONDS:
            self.send()


async def collect(transport: Transport, take: Callable[[int, LogBatch], object]) -> None:
    """Hands every rank's batches to `take`, until each has sent its last."""
    decoder = msgspec.msgpack.Decoder(LogBatch)

    async def listen(rank: int) -> None:
        channel: Channel[None] = Channel(transport, rank, LOGS)
        batch = LogBatch()
        while not batch.last:
            _, (encoded,) = await channel.receive()
            take(rank, batch := decoder.decode(encoded.data))

    await transport.loop.gather(listen(rank) for rank in range(transport.size))
