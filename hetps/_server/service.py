"""What every part of the parameter service on one rank shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from hetps._devices import Array, Device
from hetps._record import Entry
from hetps._staleness import Staleness
from hetps._transport.base import Transport

Step = Callable[[Array, Array, int], Array]
"""From a round's summed gradient, the weights and the round's number to the update."""

EVALUATOR = 0
"""The rank that published weights go to."""


class Log(Protocol):
    def record(self, entry: Entry) -> None: ...

    def trace(self, name: str, start: float, minibatch: int | None = None) -> None:
        """Notes a span of work that ends now."""


@dataclass(frozen=True)
class Service:
    transport: Transport
    rule: Staleness
    owners: Sequence[Sequence[int]]
    """For each block, the rank that runs it in each worker."""
    log: Log
    publish_every: int | None = None
    device: Device = field(default_factory=Device)
    """Where this rank's weights and updates are."""

    def lease(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return self.device.lease(shape[0], dtype)
