"""`ProportionalSampler`: larger batches for faster workers."""

import math
import numbers
from collections.abc import Iterator, Sequence, Sized

import numpy as np
import torch

from hetps._comm.call import Call
from hetps._data.sampler import Sampler
from hetps.torch._launch import join
from hetps.torch._optimizer import DistributedOptimizer
from hetps.torch._timer import StepTimer

_NAME = "ProportionalSampler"


class ProportionalSampler(torch.utils.data.Sampler[list[int]]):
    """A `batch_sampler` for a `DataLoader`, whose batch sizes follow the workers' speeds.

    A round is one batch of every worker. Each round takes the next `batch_size` times workers
    samples, and splits them in the ratio of the speeds, so that all workers take about as long. An
    epoch uses every sample once, and gives all workers the same number of batches, none of them
    empty. Each pass over the sampler is the next epoch, and begins when every rank begins it.

    Construct it on every rank, with the same arguments but for `speed`.

    Args:
        dataset: Anything with a length.
        batch_size: The mean of the workers' batch sizes.
        optimizer: The optimizer whose steps are timed. Each epoch then uses the speeds that were
            measured in the one before, and sets `optimizer.share` to match.
        speed: This worker's speed until one has been measured, in any unit that all ranks share.
        shuffle: Whether each epoch has a new random order.
        seed: The seed of those orders.

    Raises:
        MismatchError: The ranks passed different lengths or settings.
        HetpsError: An argument is invalid, or there are fewer samples than ranks.
    """

    batch_sizes: list[int]
    """Every worker's batch size in the current epoch."""

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        optimizer: DistributedOptimizer | None = None,
        *,
        speed: float = 1.0,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        # On the optimizer's communicator, a rank that is out of step gets an error, not a wait.
        is_timed = isinstance(optimizer, DistributedOptimizer)
        self._comm = comm = optimizer._comm if optimizer and is_timed else join()
        self._samples, self._shuffle, self._seed = len(dataset), bool(shuffle), seed
        problem = _problem(self._samples, comm.size, batch_size, optimizer, speed, seed)
        settings = f"{batch_size=!s}, {shuffle=!s}, {seed=!s}, optimizer={optimizer is not None}"
        call = Call(_NAME if problem else f"{_NAME}({self._samples} samples, {settings})")
        comm._dispatcher.insist(call._replace(problem=problem), _NAME)
        self._round = min(int(batch_size) * comm.size, self._samples)
        self._optimizer, self._timer, self._epoch = optimizer, StepTimer(), 0
        self.batch_sizes = _apportion(
            self._round, comm._dispatcher.share(_NAME, float(speed), float)
        )

    def set_epoch(self, epoch: int) -> None:
        """Sets the number of the next epoch, from 0, which decides its order. A resume needs it.

        Args:
            epoch: The same number on every rank.
        """
        self._epoch = int(epoch)

    def __len__(self) -> int:
        rounds, rest = divmod(self._samples, self._round)
        return rounds + (rest >= self._comm.size)

    def __iter__(self) -> Iterator[list[int]]:
        rank, epoch, self._epoch = self._comm.rank, self._epoch, self._epoch + 1
        self._rebalance(epoch)
        # With one round to an epoch, its rows are the epoch's order.
        order = Sampler(self._samples, [self._samples], self._shuffle, self._seed).rows(
            0, epoch + 1
        )
        edges, sizes = [*range(0, len(self) * self._round, self._round)], self.batch_sizes
        for rows in np.split(order, edges[1:]):
            counts = sizes if len(rows) == self._round else _apportion(len(rows), sizes)
            yield rows[sum(counts[:rank]) :][: counts[rank]].tolist()

    def _rebalance(self, epoch: int) -> None:
        dispatcher, optimizer = self._comm._dispatcher, self._optimizer
        dispatcher.insist(Call(f"epoch {epoch} of a {_NAME}"), _NAME)
        times = dispatcher.share(_NAME, self._timer.take(), float | None)
        if all(times):
            speeds = [
                size / (time or 1) for size, time in zip(self.batch_sizes, times, strict=True)
            ]
            self.batch_sizes = _apportion(self._round, speeds)
        if optimizer is not None:
            optimizer._timer = self._timer
            if optimizer._workers.settings.keys.combine == "mean":
                optimizer.share = self.batch_sizes[self._comm.rank] / self._round


def _apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers from 1 up that add up to `total`, about in the ratio of `weights`."""
    quotas = np.array(weights) / max(weights)
    quotas *= total / quotas.sum()
    counts = np.maximum(quotas.astype(int), 1)
    while (excess := counts.sum() - total) > 0:
        counts[np.argmax(np.where(counts > 1, counts - quotas, -np.inf))] -= 1
    counts[np.argsort(counts - quotas, kind="stable")[:-excess]] += 1
    return [*map(int, counts)]


def _problem(
    samples: int, ranks: int, batch_size: object, optimizer: object, speed: object, seed: object
) -> str | None:
    for name, value, least in (("batch_size", batch_size, 1), ("seed", seed, 0)):
        if not isinstance(value, numbers.Integral) or int(value) < least:
            return f"{name} must be a whole number from {least} up, not {value!r}"
    if not isinstance(speed, numbers.Real) or not 0 < float(speed) < math.inf:
        return f"speed must be a number above 0, not {speed!r}"
    if not isinstance(optimizer, DistributedOptimizer | None):
        return "optimizer must be a DistributedOptimizer; wrap it before you make the sampler"
    if samples < ranks:
        return f"{samples} samples are too few for {ranks} workers; use fewer ranks"
    return None
