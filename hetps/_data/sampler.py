"""Deals samples to the workers in rounds. Every rank works out the same deal by itself."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hetps._core.devices import Array

_SHUFFLE_STREAM = 1


class _SampleRound(NamedTuple):
    epoch: int
    start: int
    """In the epoch's order."""
    left: int
    """The epoch's samples from `start` on."""


class Sampler:
    """Round p gives each worker its minibatch p. Every sample is dealt once per epoch.

    It may take over from a dealer for other workers. Whatever that one still owes, to workers that
    were behind and of the epoch under way, is then dealt first, like an epoch of its own.
    """

    def __init__(
        self,
        samples: int,
        batch_sizes: Sequence[int],
        shuffle: bool,
        seed: int,
        after: tuple["Sampler", Sequence[int]] | None = None,
    ) -> None:
        """`after` is the earlier dealer, and the last minibatch that each of its workers ran."""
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
        whole = (epochs - self._first_epoch) * self.rounds_per_epoch
        return self._first_round - 1 + self._leftover_rounds + whole

    def rounds_of_each_size(self, first: int, last: int) -> list[int]:
        """Of the rounds from `first` to `last`. Only an epoch's last one can be short."""
        rounds: list[int] = []
        for _ in range(2):  # What was owed to an earlier dealer, and an epoch.
            end = first + (self._locate(first).left - 1) // self._full_round
            rounds, first = [*rounds, first, end], end + 1
        return [number for number in dict.fromkeys(rounds) if number <= last]

    def round_size(self, minibatch: int) -> int:
        return min(self._full_round, self._locate(minibatch).left)

    def samples_through(self, minibatch: int) -> int:
        epoch, _, left = self._locate(minibatch + 1)
        return (epoch + 1) * self._samples - left

    def _size(self, worker: int, minibatch: int) -> int:
        span = self._span(worker, self._locate(minibatch))
        return int(span.stop - span.start)

    def rows(self, worker: int, minibatch: int) -> Array:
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
        """The workers and minibatches of the earlier dealer's rounds that were not completed."""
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
