"""The arithmetic that turns gradients into updates, which a run and its replay share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from hetps._core.devices import Array
from hetps._core.ranges import split_evenly
from hetps._data.sampler import Sampler
from hetps._formats.job import Job, OptimizerConfig
from hetps._model.costs import ADD, OpCost
from hetps._model.layout import Block
from hetps._model.memory.loss_scaling import LossScale
from hetps._model.optimizers import Optimizer, learning_rate, make_optimizer
from hetps._pipeline.processor import Processor
from hetps._sync.messages import GradientInfo
from hetps._sync.norms import GradientNorms, clip_factor
from hetps._sync.record import Use

if TYPE_CHECKING:
    from hetps._sync.strategy import Strategy


def step_traffic(optimizer: OptimizerConfig) -> int:
    """The arrays that an optimizer's step reads and writes, each the size of the weights."""
    decay = 5 * bool(optimizer.weight_decay)
    return decay + (2 + 5 * bool(optimizer.momentum) if optimizer.buffers < 2 else 25)


@lru_cache(256)  # Every action asks.
def _pieces(size: int, parts: int) -> Sequence[slice]:
    return tuple(split_evenly(size, parts)) if parts else ()


class UpdateRule:
    """Says how a minibatch is cut into micro-batches, and how its gradient becomes an update.

    That covers each worker's share of a round, loss scaling, clipping and the learning rate.
    """

    def __init__(
        self,
        job: Job,
        strategy: "Strategy",
        sampler: Sampler,
        fewest_samples: int,
        progress: Callable[[int], tuple[int, int]],
    ) -> None:
        """`progress` gives a minibatch's step of the learning-rate schedule, and the last step."""
        self.settings, self._sampler, self._progress = job.optimizer, sampler, progress
        self._mode, self._combined = strategy.mode, strategy.rule.combined
        self._outer = strategy.rule.outer
        self._microbatches, self._fewest = strategy.pipeline.microbatches, fewest_samples
        self._workers, self._averages = len(job.workers), job.sync.combine == "mean"
        self._mean_over_round = self._combined and self._averages
        """Whether the loss is one mean over the whole round."""
        self.cuts_batches = self._microbatches > 1 or (self._mean_over_round and self._workers > 1)
        """Whether the samples that one loss is taken over go through the model in parts."""
        self._clip_norm = None if self._combined else job.optimizer.clip_norm
        self.needs_norms = bool(self._clip_norm) or job.model.dtype == "float16"
        """Whether a worker's stages must learn the norm of its gradient before they update."""
        self.pushes_raw_gradients = self._mean_over_round and not self.needs_norms
        """Whether `contribution` leaves a gradient as the backward pass made it."""

    def pieces(self, worker: int, minibatch: int) -> Sequence[slice]:
        """A minibatch's micro-batches that are not empty; the empty ones would come last."""
        size = self._sampler.size(worker, minibatch)
        return _pieces(size, min(self._microbatches, size // self._fewest))

    def rate(self, minibatch: int) -> float:
        """The learning rate."""
        return learning_rate(self.settings, *self._progress(minibatch))

    def share(self, worker: int, minibatch: int) -> float:
        """What a worker's update is multiplied by."""
        weight, sampler = self._mode.weight(self._workers), self._sampler
        if self._outer or not self._averages:
            return weight
        return weight * sampler.size(worker, minibatch) / sampler.round_size(minibatch)

    def wave_share(self, worker: int, first: int, last: int) -> float:
        """What the server multiplies a wave by: under `diloco`, its share of the samples."""
        if not (self._outer and self._averages):
            return 1.0
        sampler, rounds = self._sampler, range(first, last + 1)
        return sum(sampler.size(worker, n) for n in rounds) / sum(map(sampler.round_size, rounds))

    def divisor(self, worker: int, minibatch: int) -> float:
        """What the summed loss is divided by. Under `bsp` that includes the worker's share."""
        size = self._sampler.size(worker, minibatch)
        return size / self.share(worker, minibatch) if self._combined else size

    def factor(
        self, worker: int, minibatch: int, count: float, norm: float, scale: LossScale
    ) -> float | None:
        """What the next minibatch's gradient is multiplied by; None to leave it out."""
        if not (used := scale.settle(norm)):
            return None
        if count and not self._mean_over_round:
            used *= count / self._sampler.size(worker, minibatch)
        return (clip_factor(norm / used, self._clip_norm) if self._clip_norm else 1) / used

    def rescale(self, round_: int, count: float) -> float:
        """What `bsp` multiplies a round's summed gradient by, once its loss's count is known."""
        return self._sampler.round_size(round_) / count if count and self._mean_over_round else 1

    def contribution(
        self,
        optimizer: Optimizer,
        gradient: Array,
        info: GradientInfo,
        weights: Array,
        use: Use,
        factor: float | None,
    ) -> GradientInfo | None:
        """Turns a minibatch's gradient, in place, into what its worker pushes.

        `use` says which minibatch that is, and which updates its `weights` held. Under `bsp` the
        result is still a gradient, and `info` is returned to go with it.
        """
        worker, minibatch = use.worker, use.minibatch
        if factor is None or not self._sampler.size(worker, minibatch):
            gradient.fill(0)
        else:
            if factor != 1:
                gradient *= factor
            if not self._combined:
                counts = self._mode.counts_that_matter(worker, use.sees)
                lag = sum(max(0, minibatch - 1 - seen) for seen in counts) / len(counts)
                share = self.share(worker, minibatch)
                optimizer.step(gradient, weights, minibatch, lag, share, unused=info.unused)
        return info if self._combined else None

    def optimizer(self, block: Block, span: slice | None = None) -> Optimizer:
        """A new optimizer for a block, or for the elements `span` of it."""
        if self.settings.torch:
            from hetps._model.pytorch.optimizer import TorchOptimizer

            whole = list(block.whole_within(span).values())
            return TorchOptimizer(self.settings, lambda number: self._progress(number)[0], whole)
        first = span.start if span else 0
        spans = {
            parameter.name: slice(max(0, own.start - first), max(0, own.stop - first))
            for parameter, own in block.spans
        }
        return make_optimizer(self.settings, self.rate, spans)


@dataclass(frozen=True)
class CombinedStep:
    """The one optimizer step that `bsp` takes for a round, on a server or within an all-reduce.

    It rescales and clips a segment of the round's summed gradient, and steps on it.
    """

    processor: Processor
    updates: UpdateRule
    optimizer: Optimizer
    lag: float
    """How many rounds of updates the gradient's weights lacked."""
    norms: GradientNorms
    slowdown: float

    async def __call__(
        self, total: Array, info: GradientInfo, weights: Array, round_: int
    ) -> Array:
        """Returns the new weights, in the buffer of the summed gradient `total`."""
        settings = self.updates.settings
        if (factor := self.updates.rescale(round_, info.count)) != 1:
            total *= factor
        if settings.clip_norm:
            total *= clip_factor(await self.norms.of(round_, [total]), settings.clip_norm)
        return await self.processor.compute(
            lambda: self.optimizer.step(total, weights, round_, self.lag, 1, weights, info.unused),
            OpCost(traffic=(step_traffic(settings) + ADD) * total.nbytes),
            self.slowdown,
        )
