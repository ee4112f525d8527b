"""The mode "diloco": each worker takes a wave of steps alone, and the server steps on their sum."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hetps._core.devices import Array
from hetps._formats.job import SyncConfig
from hetps._model.costs import ADD, OpCost
from hetps._pipeline.processor import Processor
from hetps._sync.hooks import Hook
from hetps._sync.messages import GradientInfo
from hetps._sync.modes.base import SyncMode
from hetps._sync.staleness import Staleness

OUTER = "sync.outer"
OUTER_TRAFFIC = 3 * ADD + 6
_WAVE = 50


class DiLoCo(SyncMode):
    """Douillard et al.'s distributed low-communication training."""

    settings = ("wave", "D")

    def rule(self, keys: SyncConfig, in_flight: int, delay: int) -> Staleness:
        return Staleness(delay, keys.wave or _WAVE, keys.D, outer=True)

    def refusal(self, keys: SyncConfig) -> str | None:
        return 'sync.policy varies D; use "wsp" or "ssp"' if keys.policy else super().refusal(keys)

    def counts_that_matter(self, worker: int, sees: Sequence[int]) -> Sequence[int]:
        return [sees[worker]]

    def hooks(self, keys: SyncConfig) -> dict[str, Hook]:
        return {OUTER: Hook(Nesterov(keys.outer_lr, keys.outer_momentum), OUTER)}


class Nesterov:
    """The outer optimizer of one shard, with the arithmetic of `torch.optim.SGD(nesterov=True)`."""

    def __init__(self, lr: float, momentum: float) -> None:
        self._lr, self._momentum = lr, momentum
        self.velocity: Array | None = None

    def __call__(self, total: Array, weights: Array) -> Array:
        """Returns the new weights in the buffer of `total`, which is minus the outer gradient."""
        velocity = np.zeros_like(total) if self.velocity is None else self.velocity
        velocity *= self._momentum
        velocity += total
        total += self._momentum * velocity
        total *= self._lr
        total += weights
        self.velocity = velocity
        return total

    def state_dict(self) -> dict[str, Array]:
        return {} if self.velocity is None else {"velocity": self.velocity}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self.velocity = state["velocity"]


@dataclass(frozen=True)
class OuterStep:
    """A shard's step at the end of a round of waves."""

    processor: Processor
    hook: Hook

    async def __call__(self, total: Array, info: GradientInfo, weights: Array, last: int) -> Array:
        cost = OpCost(traffic=OUTER_TRAFFIC * total.nbytes)
        nesterov: Nesterov = self.hook.function
        return await self.processor.compute(lambda: nesterov(total, weights), cost)
