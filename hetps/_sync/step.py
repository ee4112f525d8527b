"""The one optimizer step that `bsp` takes for a round, on a server or between workers."""

from dataclasses import dataclass

from hetps._core.devices import Array
from hetps._model.costs import ADD, OpCost
from hetps._model.optimizers import Optimizer
from hetps._pipeline.processor import Processor
from hetps._sync.messages import GradientInfo
from hetps._sync.norms import GradientNorms, clip_factor
from hetps._sync.updates import UpdateRule, step_traffic


@dataclass(frozen=True)
class CombinedStep:
    """Rescales and clips a segment of a round's summed gradient, and steps on it."""

    processor: Processor
    updates: UpdateRule
    optimizer: Optimizer
    lag: float
    """How many rounds of updates the gradient's weights lacked."""
    norms: GradientNorms
    slowdown: float

    async def __call__(
        self, gradient: Array, info: GradientInfo, weights: Array, round_: int
    ) -> Array:
        """The new weights, in the gradient's buffer."""
        settings = self.updates.settings
        if (factor := self.updates.rescale(round_, info.count)) != 1:
            gradient *= factor
        if settings.clip_norm:
            gradient *= clip_factor(await self.norms.of(round_, [gradient]), settings.clip_norm)
        return await self.processor.compute(
            lambda: self.optimizer.step(
                gradient, weights, round_, self.lag, 1, weights, info.unused
            ),
            OpCost(traffic=(step_traffic(settings) + ADD) * gradient.nbytes),
            self.slowdown,
        )
