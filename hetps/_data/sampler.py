"""Assigns samples to workers. Every rank computes the same assignment, without messages."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hetps._core.devices import Array

_SHUFFLE_STREAM = 1


class _SampleRound(NamedTuple):
    """Where a round lies in its epoch."""

    epoch: int
    start: int
    """The position of its first sample in the epoch's order."""
    left: int
    """How many samples the epoch has from `start` on."""


class Sampler:
    """Gives each worker its rows for each minibatch, so that an epoch uses every sample once.

    Round p takes the next samples of the epoch, and splits them in the ratio of the workers' batch
    sizes. An epoch's last round may be short, so a minibatch may be empty.

    After a resume with other workers, it continues an earlier sampler. The *leftover* then comes
    first, like an epoch of its own: the minibatches that slower workers had not run, and the rest
    of the unfinished epoch.
    """

    def __init__(
        self,
        samples: int,
        batch_sizes: Sequence[int],
        shuffle: bool,
        seed: int,
        after: tuple["Sampler", Sequence[int]] | None = None,
    ) -> None:
        """`after` is the earlier sampler, and the last minibatch that each of its workers ran."""
        self._samples, self._shuffle, self._seed, self._after = samples, shuffle, seed, after
        self._offsets: list[int] = [0, *accumulate(batch_sizes)]
        self._full_round = self._offsets[-1]
        self.rounds_per_epoch = -(-samples // self._full_round)
        self._orders: dict[int, Array] = {}
        self.size = lru_cache(64)(self._size)  # Every action of a pipeline asks for it.
        self._first_round, self._first_epoch, self._leftover = 1, 0, 0
        if after:
            earlier, self._first_round = after[0], max(after[1]) + 1
            epoch, start, left = earlier._locate(self._first_round)
            under_way = bool(start) or epoch < earlier._first_epoch
            self._first_epoch = epoch + under_way
            self._leftover = sum(earlier.size(*each) for each in self._missed()) + left * under_way
        self._leftover_rounds = -(-self._leftover // self._full_round)

    def last_round(self, epochs: int) -> int:
        """The number of the round that completes `epochs` epochs."""
        whole = (epochs - self._first_epoch) * self.rounds_per_epoch
        return self._first_round - 1 + self._leftover_rounds + whole

    def rounds_of_each_size(self, first: int, last: int) -> list[int]:
        """A few of the rounds from `first` to `last`, among which every size occurs."""
        rounds: list[int] = []
        for _ in range(2):  # The leftover, then an epoch. Only the last round of each is short.
            end = first + (self._locate(first).left - 1) // self._full_round
            rounds, first = [*rounds, first, end], end + 1
        return [number for number in dict.fromkeys(rounds) if number <= last]

    def round_size(self, minibatch: int) -> int:
        """The number of samples in that round, over all workers."""
        return min(self._full_round, self._locate(minibatch).left)

    def samples_through(self, minibatch: int) -> int:
        """The number of samples in all rounds up to and including that one."""
        epoch, _, left = self._locate(minibatch + 1)
        return (epoch + 1) * self._samples - left

    def _size(self, worker: int, minibatch: int) -> int:
        span = self._span(worker, self._locate(minibatch))
        return int(span.stop - span.start)

    def rows(self, worker: int, minibatch: int) -> Array:
        """The indices of the samples in a worker's minibatch."""
        round_ = self._locate(minibatch)
        return self._rows(round_.epoch, self._span(worker, round_))

    def _locate(self, minibatch: int) -> _SampleRound:
        rounds, epoch, length = minibatch - self._first_round, self._first_epoch - 1, self._leftover
        if rounds >= self._leftover_rounds:
            epochs, rounds = divmod(rounds - self._leftover_rounds, self.rounds_per_epoch)
            epoch, length = self._first_epoch + epochs, self._samples
        return _SampleRound(epoch, rounds * self._full_round, length - rounds * self._full_round)

    def _span(self, worker: int, round_: _SampleRound) -> slice:
        start, whole = round_.start, self._full_round
        size, (first, last) = min(whole, round_.left), self._offsets[worker : worker + 2]
        return slice(start + size * first // whole, start + size * last // whole)

    def _rows(self, epoch: int, span: slice) -> Array:
        if epoch < self._first_epoch:
            return self._leftover_rows[span]
        if not self._shuffle:
            return np.arange(span.start, span.stop)
        if epoch not in self._orders:
            random = np.random.default_rng([self._seed, _SHUFFLE_STREAM, epoch])
            # The epoch before may still have minibatches in flight.
            self._orders = {e: order for e, order in self._orders.items() if e == epoch - 1}
            self._orders[epoch] = random.permutation(self._samples)
        return self._orders[epoch][span]

    def _missed(self) -> Iterator[tuple[int, int]]:
        """The (worker, minibatch) pairs that the earlier sampler's slower workers did not run."""
        assert self._after
        ends = self._after[1]
        rounds = range(min(ends) + 1, self._first_round)
        return ((worker, p) for p in rounds for worker, end in enumerate(ends) if end < p)

    @cached_property
    def _leftover_rows(self) -> Array:
        assert self._after
        earlier = self._after[0]
        epoch, start, left = earlier._locate(self._first_round)
        rest = earlier._rows(epoch, slice(start, start + left * (epoch < self._first_epoch)))
        return np.concatenate([*(earlier.rows(*each) for each in self._missed()), rest])
