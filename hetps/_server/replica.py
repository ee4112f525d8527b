"""The versions of one block on which one worker runs.

A version is always summed in the same order, whenever its parts arrived:

    ((snapshot + own wave) + own wave ...) + own updates so far in the next wave

So no own update is lost or doubled by a pull, and the record is enough to repeat every rounding.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from hetps._devices import Array
from hetps._layout import Block
from hetps._server.links import Link
from hetps._server.messages import Push
from hetps._server.service import Service
from hetps._staleness import FOREVER


@dataclass(frozen=True, slots=True)
class Version:
    """A buffer that never changes, and what was added up to make it."""

    values: Array
    sees: tuple[int, ...]
    pulled: int
    """How many of this worker's own updates the snapshot had."""
    bound: int | None = None


@dataclass(frozen=True, slots=True)
class _Sum:
    """Of this worker's updates `first` to `last`, all from one wave."""

    values: Array
    first: int
    last: int


class Replica:
    def __init__(
        self,
        service: Service,
        block: Block,
        worker: int,
        link: Link,
        eager: bool,
        minibatches: int = FOREVER,
    ) -> None:
        self.block, self.link = block, link
        self._rule, self._worker = service.rule_for(block.index, worker), worker
        self._device, self._corrected = service.device, service.corrected
        self._used: Version | None = None
        self._eager, self._minibatches = eager, minibatches
        self.updates = 0
        self._base: Version | None = None
        self._serves_until = 0
        self._filling: _Sum | None = None
        self._waves: deque[_Sum] = deque()
        """Pushed, but not yet seen in a snapshot."""
        self._partial_sums: deque[_Sum] = deque()
        """Of unfinished waves, for as long as a later minibatch may need them."""

    def ready(self, minibatch: int) -> bool:
        """Whether the server has let this minibatch run. Pulls, if that is what it takes."""
        self._take_answers(minibatch)
        waiting = self.link.unanswered
        if minibatch > self._serves_until:
            if not waiting:
                self.link.pull(minibatch)
            return False
        # Pushes must not pile up before a server that has fallen behind.
        return not waiting or waiting[0] > minibatch - self._rule.wave

    @property
    def unconfirmed_waves(self) -> int:
        return len(self._waves)

    def version(self, minibatch: int) -> Version:
        """The weights for a minibatch that is `ready`. Minibatches must ask in order."""
        assert self._base
        own = self._rule.own(minibatch) if self._rule.exact else self.updates
        for wave in self._waves:
            if self._base.sees[self._worker] < wave.last <= own:
                self._base = self._plus(self._base, wave)
        while self._partial_sums and self._partial_sums[0].last < own:
            self._partial_sums.popleft()
        if self._partial_sums and self._partial_sums[0].last == own:
            return self._plus(self._base, self._partial_sums[0])
        return self._base

    def add(self, update: Array, used: Version | None = None) -> None:
        """Takes over the next minibatch's update. Call `push_if_due` after it."""
        self.updates += 1
        self._used = used if self._corrected else None
        first = self.updates
        if self._filling:
            first = self._filling.first
            np.add(self._filling.values, update, out=update)
        self._filling = _Sum(update, first, self.updates)
        if self.updates % self._rule.wave:
            if not self._rule.exact:
                self._partial_sums.clear()
            self._partial_sums.append(self._filling)

    def push_if_due(self, halt: bool = False) -> None:
        if self.updates % self._rule.wave == 0:
            self._push(halt)
            self._pull_after_push()

    def close(self) -> None:
        """Pushes a short last wave, and holds nobody back from here on."""
        self._push(halt=False)
        self.link.close()

    def _push(self, halt: bool) -> None:
        if wave := self._filling:
            sees, stale = (self._used.sees, [self._used.values]) if self._used else ((), [])
            self.link.push(Push(wave.first, wave.last, halt, sees), wave.values, *stale)
            self._filling = None
            if not self._rule.combined:
                self._waves.append(wave)

    def _pull_after_push(self) -> None:
        rule = self._rule
        if rule.lockstep:
            # The snapshot of just this round, asked for by the first minibatch that needs it.
            minibatch = rule.last_served_by(self.updates - rule.wave) + 1
        else:
            minibatch = self.updates + rule.delay
        if (self._eager or rule.lockstep) and minibatch <= self._minibatches:
            self.link.pull(minibatch)

    def _take_answers(self, minibatch: int) -> None:
        answers = self.link.answers
        while answers and (minibatch > self._serves_until or not self._rule.exact):
            snapshot, values = answers.popleft()
            pulled = snapshot.sees[self._worker]
            self._base = Version(values, snapshot.sees, pulled, snapshot.bound)
            self._serves_until = snapshot.serves_until
            while self._waves and self._waves[0].last <= pulled:
                self._waves.popleft()

    def _plus(self, version: Version, own: _Sum) -> Version:
        sees = list(version.sees)
        assert own.first == sees[self._worker] + 1, "own updates are added once, in order"
        sees[self._worker] = own.last
        values = self._device.lease(self.block.size, self.block.dtype)
        return Version(
            np.add(version.values, own.values, out=values),
            tuple(sees),
            version.pulled,
            version.bound,
        )
