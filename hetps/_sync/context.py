"""What every part of the parameter service on one rank shares."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from hetps._comm.backends.handshake import Handshake
from hetps._comm.transport.base import Transport
from hetps._core.devices import Array, Device
from hetps._model.costs import ADD, OpCost
from hetps._sync.messages import GradientInfo
from hetps._sync.norms import GradientNorms, clip_factor
from hetps._sync.record import Entry
from hetps._sync.staleness import Staleness

COORDINATOR = 0
"""The rank that published weights go to."""


class Log(Protocol):
    def record(self, entry: Entry) -> None: ...

    def trace(self, name: str, start: float, minibatch: int | None = None) -> None:
        """Notes a span of work that ends now."""


@dataclass(frozen=True)
class CombinedStep:
    """`bsp`'s one optimizer step for a round."""

    transport: Transport
    rescale: Callable[[int, float], float]
    """From a round and its loss's count to the factor that makes its summed gradient a mean."""
    step: Callable[[Array, Array, int, Collection[str]], Array]
    traffic: int
    """Of `step`, in multiples of the weights."""
    norms: GradientNorms
    clip_norm: float | None
    slowdown: float

    async def __call__(
        self, gradient: Array, info: GradientInfo, weights: Array, round_: int
    ) -> Array:
        """The new weights, in the buffer of the round's summed gradient."""
        if (factor := self.rescale(round_, info.count)) != 1:
            gradient *= factor
        if self.clip_norm:
            gradient *= clip_factor(await self.norms.of(round_, [gradient]), self.clip_norm)
        return await self.transport.compute(
            lambda: self.step(gradient, weights, round_, info.unused),
            OpCost(traffic=(self.traffic + ADD) * gradient.nbytes),
            self.slowdown,
        )


@dataclass(frozen=True)
class SyncContext:
    transport: Transport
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
    handshake: Handshake | None = None
    """Memory shared with the other owners of this rank's only block."""

    @property
    def starts(self) -> list[int]:
        return list(self.start or [0] * len(self.owners[0]))

    def rule_for(self, block: int, worker: int) -> Staleness:
        return replace(self.rule, delay=self.delays[block][worker]) if self.delays else self.rule

    def lease(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return self.device.lease(shape[0], dtype)
