"""What every part of the parameter service on one rank shares."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from hetps._comm.transport.base import Transport
from hetps._core.devices import Array, Device
from hetps._pipeline.processor import Processor
from hetps._sync.record import Entry
from hetps._sync.staleness import Staleness

COORDINATOR = 0
"""The rank that published weights go to."""


class Log(Protocol):
    def record(self, entry: Entry) -> None: ...

    def trace(self, name: str, start: float, minibatch: int | None = None) -> None:
        """Notes a span of work that ends now."""


@dataclass(frozen=True)
class SyncContext:
    processor: Processor
    rule: Staleness
    owners: Sequence[Sequence[int]]
    """For each block, the rank that runs it in each worker."""
    log: Log
    publish_every: int | None = None
    device: Device = field(default_factory=Device)
    """Where this rank's weights and updates are."""
    delays: Sequence[Sequence[int]] | None = None
    """For each block and worker, in place of the rule's."""
    corrected: bool = False
    """Whether a push comes with the weights that it was made on."""
    start: Sequence[int] | None = None
    """After a resume, how many updates of each worker the starting weights stand for."""

    @property
    def transport(self) -> Transport:
        return self.processor.transport

    @property
    def starts(self) -> list[int]:
        return list(self.start or [0] * len(self.owners[0]))

    def rule_for(self, block: int, worker: int) -> Staleness:
        return replace(self.rule, delay=self.delays[block][worker]) if self.delays else self.rule

    def lease(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return self.device.lease(shape[0], dtype)
