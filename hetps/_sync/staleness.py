"""The one staleness rule, which workers, servers and the audit all use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

FOREVER = 2**62
"""A minibatch number that no run reaches."""


@dataclass(frozen=True)
class Staleness:
    """Which updates the weights of a minibatch must hold.

    The schedule sets `delay`; the sync mode sets `wave` and `bound`. With delay=2, wave=2
    and bound=1 the least that each minibatch holds is

        minibatch   1 2 3 4 5 6 7 8
        own         0 0 1 2 3 4 5 6
        others      0 0 0 0 0 2 2 4    <- 6 is the first that can be held back
    """

    delay: int
    wave: int
    bound: int | None
    """D, in waves. None lets workers drift apart without limit."""
    exact: bool = False
    """Weights hold the least that the rule allows and no more, so a run repeats."""
    combined: bool = False
    """Each round's gradients are summed and the optimizer steps once, as in `bsp`."""
    stashed: bool = False
    """The schedule gives each minibatch exactly the least of its own worker's updates."""
    outer: bool = False
    """The server steps an outer optimizer on each round of waves, as in `diloco`."""

    @property
    def steps_by_round(self) -> bool:
        """Whether the global weights take one step on the sum of a round's pushes."""
        return self.combined or self.outer

    @property
    def lockstep(self) -> bool:
        """Whether the global weights advance only by whole rounds of pushes."""
        return self.exact or self.steps_by_round

    @property
    def fixed(self) -> bool:
        """Whether a minibatch gets its old version even where a newer one is at hand."""
        return self.exact or (self.stashed and self.combined)

    def own(self, minibatch: int) -> int:
        """How many of its own worker's updates a minibatch must see."""
        return max(0, minibatch - self.delay)

    def others(self, minibatch: int) -> int:
        """How many of every other worker's updates a minibatch must see."""
        if self.bound is None:
            return 0
        return self.wave * max(0, self.own(minibatch) // self.wave - self.bound)

    def last_served_by(self, updates: int) -> int:
        """The last minibatch that may run on weights with that many updates of every worker."""
        if self.bound is None:
            return FOREVER
        return (updates // self.wave + self.bound + 1) * self.wave + self.delay - 1

    def wave_end(self, minibatch: int) -> int:
        """The last minibatch of the wave that this one belongs to."""
        return -(-minibatch // self.wave) * self.wave

    def waves(self, done: int, last: int) -> Iterator[tuple[int, int]]:
        """The first and last minibatch of each wave, or part of one, after `done` up to `last`."""
        while done < last:
            yield done + 1, (done := min(self.wave_end(done + 1), last))

    @property
    def local_threshold(self) -> int:
        """The most updates of its own worker that a minibatch may lack."""
        return self.delay - 1

    @property
    def global_threshold(self) -> int | None:
        """The most updates of another worker that a minibatch may lack."""
        return None if self.bound is None else self.last_served_by(0) - 1


def lacking(minibatch: int, worker: int, sees: Sequence[int]) -> tuple[int, int]:
    """The local and the global staleness of a minibatch that saw `sees[j]` updates of worker j."""
    others = (*sees[:worker], *sees[worker + 1 :])
    return minibatch - 1 - sees[worker], max(0, minibatch - 1 - min(others, default=minibatch))
