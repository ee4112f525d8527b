"""The versions of one block on which one worker runs.

A version is always summed in the same order, whenever its parts arrived:

    ((snapshot + own wave) + own wave ...) + own updates so far in the next wave

So no own update is lost or doubled by a pull, and the record is enough to repeat every rounding.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from hetps._core.devices import Array
from hetps._model.layout import Block
from hetps._sync.context import SyncContext
from hetps._sync.links import Link
from hetps._sync.messages import GradientInfo, Push, Snapshot
from hetps._sync.staleness import FOREVER

Past = dict[tuple[str, int, int], Array]
"""The old buffers that minibatches after a checkpoint still need.

The keys are ("version", updates pulled, own updates) and ("sum", first update, last update).
"""


@dataclass(frozen=True, slots=True)
class Version:
    """Weights that a minibatch runs on, and the updates that they hold. They never change."""

    values: Array
    sees: tuple[int, ...]
    pulled: int
    """How many of this worker's own updates the snapshot had."""
    bound: int | None = None


@dataclass(frozen=True, slots=True)
class _Sum:
    """The sum of this worker's updates `first` to `last`, which are all from one wave."""

    values: Array
    first: int
    last: int


class Replica:
    """One worker's copy of one block of parameters.

    It builds the version that each minibatch runs on, sums the worker's updates into waves, and
    pushes and pulls through its `link`. An `eager` one pulls after every push, as long as one of
    the run's `minibatches` will use the answer. Otherwise it pulls only when the staleness bound
    forces it to.
    """

    def __init__(
        self,
        sync: SyncContext,
        block: Block,
        worker: int,
        link: Link,
        eager: bool,
        minibatches: int = FOREVER,
    ) -> None:
        self.block, self.link = block, link
        self._rule, self._worker = sync.rule_for(block.index, worker), worker
        self._device, self._corrected = sync.device, sync.corrected
        self._wave_share = sync.wave_share
        self._used: Version | None = None
        self._info = GradientInfo()
        self._eager, self._minibatches = eager, minibatches
        self.updates = sync.starts[worker]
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

    def forget_if_unused(self) -> None:
        """For a worker that pushes without pulling. Its next snapshot will have all it sent."""
        if len(self._waves) > 1 and not self.link.unanswered and not self.link.answers:
            self._waves.clear()
            self._base, self._serves_until = None, 0

    def version(self, minibatch: int) -> Version:
        """The weights for a minibatch that is `ready`. Minibatches must ask in order."""
        assert self._base
        own = self._rule.own(minibatch) if self._rule.fixed else self.updates
        for wave in self._waves:
            if self._base.sees[self._worker] < wave.last <= own:
                self._base = self._plus(self._base, wave)
        while self._partial_sums and self._partial_sums[0].last < own:
            self._partial_sums.popleft()
        if self._partial_sums and self._partial_sums[0].last == own:
            return self._plus(self._base, self._partial_sums[0])
        return self._base

    def add(
        self, update: Array, used: Version | None = None, info: GradientInfo | None = None
    ) -> None:
        """Takes over the next minibatch's update, or its gradient. Call `push_if_due` after it."""
        self.updates += 1
        self._info = info or self._info
        self._used = used if self._corrected else None
        first = self.updates
        if self._filling:
            first = self._filling.first
            np.add(self._filling.values, update, out=update)
        self._filling = _Sum(update, first, self.updates)
        if self.updates % self._rule.wave:
            if not self._rule.fixed:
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

    def past(self) -> Past:
        """What a checkpoint must hold besides the global weights. The run must be quiescent.

        That is nothing, unless the rule fixes which old versions later minibatches run on.
        """
        if not self._rule.fixed or not self._base:
            return {}
        answers = (Version(values, s.sees, s.sees[0]) for s, values in self.link.answers)
        older = (each for each in (self._base, *answers) if each.pulled < self.updates)
        versions = [v for v in older if self.updates < self._rule.last_served_by(v.pulled)]
        if not versions:
            return {}
        sums = [wave for wave in self._waves if wave.last > versions[0].pulled]
        sums += [s for s in self._partial_sums if s.last >= self._rule.own(self.updates + 1)]
        past = {("version", v.pulled, v.sees[self._worker]): v.values for v in versions}
        return past | {("sum", each.first, each.last): each.values for each in sums}

    def restore(self, past: Past, workers: int) -> None:
        """The inverse of `past`, for a new replica."""
        for (kind, first, last), values in sorted(past.items()):
            serves_until = self._rule.last_served_by(first)
            if kind == "sum":
                sums = self._partial_sums if last % self._rule.wave else self._waves
                sums.append(_Sum(values, first, last))
            elif self._base:
                self.link.answers.append((Snapshot((first,) * workers, serves_until), values))
            else:
                sees = tuple(last if n == self._worker else first for n in range(workers))
                self._base, self._serves_until = Version(values, sees, first), serves_until
        if past:
            self._pull_after_push()

    def _push(self, halt: bool) -> None:
        if wave := self._filling:
            sees, stale = (self._used.sees, [self._used.values]) if self._used else ((), [])
            share = self._wave_share(self._worker, wave.first, wave.last)
            push = Push(wave.first, wave.last, halt, sees, self._info, share)
            self.link.push(push, wave.values, *stale)
            self._filling = None
            if not self._rule.combined:
                self._waves.append(wave)

    def _pull_after_push(self) -> None:
        rule = self._rule
        if rule.lockstep:
            # The snapshot of just this round, asked for by the first minibatch that needs it.
            # That may lie past the end, where a longer run would resume.
            self.link.pull(rule.last_served_by(self.updates - rule.wave) + 1)
        elif self._eager and self.updates + rule.delay <= self._minibatches:
            self.link.pull(self.updates + rule.delay)

    def _take_answers(self, minibatch: int) -> None:
        answers = self.link.answers
        while answers and (minibatch > self._serves_until or not self._rule.fixed):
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
        np.add(version.values, own.values, out=values)
        return Version(values, tuple(sees), version.pulled, version.bound)
