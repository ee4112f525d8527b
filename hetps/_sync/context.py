"""The settings and services that all replicas, links and server shards on one rank share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from hetps._comm.transport.base import Topic, Transport
from hetps._comm.transport.channel import Channel
from hetps._core.devices import HOST, META, Device
from hetps._pipeline.processor import Processor
from hetps._sync.record import Entry
from hetps._sync.staleness import Staleness

COORDINATOR = 0
"""The rank that published weights go to."""


class Log(Protocol):
    """Takes the entries of the record and the spans of the trace."""

    def record(self, entry: Entry) -> None: ...

    def begin(self) -> Any:
        """The start of a span."""

    def trace(self, name: str, start: Any, minibatch: int | None = None) -> None:
        """Notes a span of work that ends now."""


@dataclass(frozen=True)
class SyncContext:
    """One rank's transport and device, the staleness rule, and the ranks that run each block."""

    processor: Processor
    rule: Staleness
    owners: Sequence[Sequence[int]]
    """For each block, the rank that runs it in each worker."""
    log: Log
    publish_every: int | None = None
    """After how many rounds the global weights go to the coordinator, to be evaluated."""
    device: Device = field(default_factory=Device)
    """Where this rank's weights and updates are."""
    delays: Sequence[Sequence[int]] | None = None
    """The pipeline's delay for each block and worker, in place of `rule.delay`."""
    corrected: bool = False
    """Whether a push comes with the weights that it was computed on, for `optimizer.custom`."""
    start: Sequence[int] | None = None
    """After a resume, how many updates of each worker the starting weights stand for."""
    compress: str = "none"
    wave_share: Callable[[int, int, int], float] = field(default=lambda worker, first, last: 1.0)
    """The `Push.share` of a worker's wave."""

    @property
    def transport(self) -> Transport:
        return self.processor.transport

    @property
    def host(self) -> Device:
        """Where compressed messages are."""
        return META if self.device is META else HOST

    @property
    def starts(self) -> list[int]:
        return list(self.start or [0] * len(self.owners[0]))

    def rule_for(self, block: int, worker: int) -> Staleness:
        return replace(self.rule, delay=self.delays[block][worker]) if self.delays else self.rule

    def channel(self, peer: int, topic: Topic, index: int = 0, kind: Any = None) -> Channel[Any]:
        """A channel to `peer`, which receives headers of type `kind`."""
        return Channel(self.transport, peer, topic, index, kind)
