"""Deals samples to the workers in rounds. Every rank works out the same deal by itself."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from hetps._devices import Array

_SHUFFLE_STREAM = 1


class Dealer:
    """Round p gives each worker its minibatch p. Every sample is dealt once per epoch."""

    def __init__(self, samples: int, batch_sizes: Sequence[int], shuffle: bool, seed: int) -> None:
        self._samples, self._shuffle, self._seed = samples, shuffle, seed
        self._before: list[int] = [0, *accumulate(batch_sizes)]
        self._full_round = self._before[-1]
        self.rounds_per_epoch = -(-samples // self._full_round)
        self._orders: dict[int, Array] = {}

    def round_size(self, minibatch: int) -> int:
        start = (minibatch - 1) % self.rounds_per_epoch * self._full_round
        return min(self._full_round, self._samples - start)

    def samples_through(self, minibatch: int) -> int:
        epochs, rounds = divmod(minibatch, self.rounds_per_epoch)
        return epochs * self._samples + rounds * self._full_round

    def size(self, worker: int, minibatch: int) -> int:
        span = self._span(worker, minibatch)
        return int(span.stop - span.start)

    def rows(self, worker: int, minibatch: int) -> Array:
        span, epoch = self._span(worker, minibatch), (minibatch - 1) // self.rounds_per_epoch
        if not self._shuffle:
            return np.arange(span.start, span.stop)
        if epoch not in self._orders:
            random = np.random.default_rng([self._seed, _SHUFFLE_STREAM, epoch])
            # The epoch before may still have minibatches in flight.
            self._orders = {e: order for e, order in self._orders.items() if e == epoch - 1}
            self._orders[epoch] = random.permutation(self._samples)
        return self._orders[epoch][span]

    def _span(self, worker: int, minibatch: int) -> slice:
        start = (minibatch - 1) % self.rounds_per_epoch * self._full_round
        size, whole = self.round_size(minibatch), self._full_round
        first, last = self._before[worker : worker + 2]
        return slice(start + size * first // whole, start + size * last // whole)
