"""Each rank's trace, record and losses, on their way to the one rank that writes files.

They leave in small batches, so that memory stays flat and hosts need no common file system.
"""

from collections import defaultdict, deque
from collections.abc import Callable

import msgspec
import numpy as np

from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import Channel
from hetps._core.devices import HOST, Device, Gpu, ScalarFuture
from hetps._core.devices.timeline import GpuTimeline, Timestamp
from hetps._formats import trace
from hetps._sync import record
from hetps._train.commands import LOGS
from hetps._train.memory_monitor import MemoryMonitor

_BATCH_SECONDS = 0.25
_BATCH_BYTES = 1 << 16


class LossReport(msgspec.Struct, array_like=True):
    """The loss of one minibatch of one worker, and when it was computed."""

    worker: int
    minibatch: int
    samples: int
    count: float
    total: float | None
    """The loss times its count, if there were samples and they were computed."""
    seconds: float


class RankUsage(msgspec.Struct):
    """What a rank has used in this attempt, for the run's summary."""

    versions: int = 0
    """The most weight versions that it held at once."""
    activations: int = 0
    """The most micro-batches, of one chunk each, whose activations it held at once."""
    overflows: int = 0
    """The minibatches that it left out, since float16 overflowed."""
    memory: int | None = None
    """The most bytes that training added, if that was measured."""
    pushed: int = 0
    """The bytes that it sent to servers. `pulled` are those that it got from them."""
    pulled: int = 0
    seconds: dict[str, float] = {}
    """The time in each kind of span in the trace."""


class LogBatch(msgspec.Struct, array_like=True):
    """One message of a rank's log: all that has happened since the one before."""

    trace: bytearray = msgspec.field(default_factory=bytearray)
    record: bytearray = msgspec.field(default_factory=bytearray)
    losses: list[LossReport] = msgspec.field(default_factory=list)
    position: int | None = None
    """A stage's answer to a pause: the last minibatch that it has started."""
    usage: RankUsage | None = None
    """Only the last batch has it."""
    interrupted: bool = False
    """A signal has asked this rank to stop."""


class RankLog:
    """Collects one rank's trace spans, record entries and losses, and sends them to `writer`.

    On a GPU, a span lasts from when the device came to its start until it came to its end.
    """

    def __init__(
        self,
        transport: Transport,
        writer: int,
        monitor: MemoryMonitor | None = None,
        interrupted: Callable[[], bool] = lambda: False,
        device: Device = HOST,
    ) -> None:
        self._monitor, self._interrupted = monitor, interrupted
        self._rank, self._now = transport.rank, transport.loop.now
        self._channel: Channel[None] = Channel(transport, writer, LOGS)
        self._batch = LogBatch()
        self._losses: deque[tuple[LossReport, list[ScalarFuture]]] = deque()
        self._timeline = GpuTimeline(device, self._now) if isinstance(device, Gpu) else None
        self._spans: deque[tuple[str, Timestamp, Timestamp, int | None]] = deque()
        """Those that the GPU has yet to finish."""
        self.usage = RankUsage(seconds=defaultdict(float))
        self.start_clock()

    def start_clock(self, seconds: float = 0.0) -> None:
        self._sent = self._now()
        self._origin = self._sent - seconds

    def seconds(self) -> float:
        return self._now() - self._origin

    def record(self, entry: record.Entry) -> None:
        self._batch.record += record.encode(entry)
        self._send_if_due()

    def begin(self) -> float | Timestamp:
        """The start of a span, for `trace`."""
        return self._timeline.stamp() if self._timeline else self._now()

    def trace(self, name: str, start: float | Timestamp, minibatch: int | None = None) -> None:
        """Ends a span."""
        if isinstance(start, Timestamp):
            assert self._timeline
            self._spans.append((name, start, self._timeline.stamp(), minibatch))
        else:
            self._add_span(name, start, self._now(), minibatch)
        if self._monitor and (nbytes := self._monitor.report()) is not None:
            self._batch.trace += trace.memory(self._rank, self.seconds(), nbytes)
        self._send_if_due()

    def _add_span(self, name: str, start: float, end: float, minibatch: int | None) -> None:
        edges = (start - self._origin, end - self._origin)
        self._batch.trace += trace.span(self._rank, name, *edges, minibatch)
        self.usage.seconds[name] += end - start

    def _add_finished_spans(self, wait: bool) -> None:
        if self._timeline:
            self._timeline.update(wait)
        while self._spans:
            name, start, end, minibatch = self._spans[0]
            if start.seconds is None or end.seconds is None:
                return
            self._add_span(name, start.seconds, end.seconds, minibatch)
            self._spans.popleft()

    def loss(
        self, worker: int, minibatch: int, samples: int, count: float, parts: list[ScalarFuture]
    ) -> None:
        """Logs a loss. Only a pause or the end waits for `parts` that are still on a GPU."""
        report = LossReport(worker, minibatch, samples, count, None, self.seconds())
        self._losses.append((report, parts))

    def watch_memory(self) -> None:
        if self._monitor:
            self._monitor.sample()

    def send(self, position: int | None = None, last: bool = False) -> None:
        self._add_finished_spans(waits := last or position is not None)
        batch, self._batch, self._sent = self._batch, LogBatch(), self._now()
        batch.position, batch.interrupted = position, self._interrupted()
        self.usage.memory = self._monitor.peak if self._monitor else None
        batch.usage = self.usage if last else None
        while self._losses and (waits or all(part.arrived() for part in self._losses[0][1])):
            loss, parts = self._losses.popleft()
            loss.total = sum(part.wait() for part in parts) if parts else None
            batch.losses.append(loss)
        self._channel.send(None, np.frombuffer(msgspec.msgpack.encode(batch), np.uint8))

    def _send_if_due(self) -> None:
        full = len(self._batch.trace) + len(self._batch.record) > _BATCH_BYTES
        if full or self._now() - self._sent > _BATCH_SECONDS:
            self.send()


async def collect(transport: Transport, take: Callable[[int, LogBatch], object]) -> list[RankUsage]:
    """Hands every rank's batches to `take`, until each has sent its last. Returns their usage."""
    decoder = msgspec.msgpack.Decoder(LogBatch)

    async def listen(rank: int) -> RankUsage:
        channel, batch = Channel[None](transport, rank, LOGS), LogBatch()
        while not batch.usage:
            _, (encoded,) = await channel.receive()
            take(rank, batch := decoder.decode(encoded.data))
        return batch.usage

    return await transport.loop.gather(map(listen, range(transport.size)))
