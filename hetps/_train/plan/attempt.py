"""A leg is the part of a run from one start or resume to the next. This is how it joins on."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from hetps._core.errors import InputError, count
from hetps._data.sampler import Sampler
from hetps._formats.job import Job
from hetps._sync.staleness import Staleness


class SamplerState(NamedTuple):
    batch_sizes: list[int]
    ends: list[int]
    """The last minibatch that each worker ran."""


class ResumePoint(msgspec.Struct, frozen=True):
    """How far a run had come when it was at rest."""

    deals: list[SamplerState]
    """One for each set of workers that the run has had."""
    rule: Staleness
    stagger: dict[str, list[int]]
    floor: list[int]

    @property
    def ends(self) -> list[int]:
        return self.deals[-1].ends

    @property
    def step(self) -> int:
        """The slowest worker's minibatches, by which its checkpoint is known."""
        return min(self.ends)


class Attempt:
    """The same workers go on where each one stopped. Others start level, and deal what is left."""

    def __init__(self, job: Job, rule: Staleness, samples: int, after: ResumePoint | None) -> None:
        self.after, self.samples, self._rule = after, samples, rule
        self._sizes = sizes = [worker.batch_size or 0 for worker in job.workers]
        deals = after.deals if after else [SamplerState(sizes, [0] * len(sizes))]
        ends = deals[-1].ends
        # Another rule may not allow for the lead that some workers have.
        level = len(set(ends)) == 1 or (after is not None and after.rule == rule)
        self.same_workers = deals[-1].batch_sizes == sizes and level
        self._closed = deals[:-1] if self.same_workers else deals
        self.start = ends if self.same_workers else [max(ends)] * len(sizes)
        """For each worker, the number of the minibatch before its first."""

        order, earlier = (job.data.shuffle, job.train.seed), None
        for deal in self._closed:
            earlier = (Sampler(samples, deal.batch_sizes, *order, earlier), deal.ends)
        self.sampler = Sampler(samples, sizes, *order, earlier)
        self._unbroken = job.train.steps or (job.train.epochs or 0) * self.sampler.rounds_per_epoch
        if job.train.steps:
            skipped = sum(max(ends) - sum(ends) // len(ends) for _, ends in self._closed)
            self.last = job.train.steps + skipped
        else:
            self.last = self.sampler.last_round(job.train.epochs or 0)
        if self.last < max(self.start):
            raise InputError(
                f"the run has done {count(max(self.start), 'minibatch')}, which is past the end of "
                f"this job; raise train.{'steps' if job.train.steps else 'epochs'}."
            )

    def minibatches(self, worker: int) -> range:
        return range(self.start[worker] + 1, self.last + 1)

    def progress(self, minibatch: int) -> tuple[int, int]:
        """Its number, and the last, had these workers made the whole run. For the learning rate."""
        return max(1, minibatch + self._unbroken - self.last), self._unbroken

    def join(self, stagger: dict[str, list[int]]) -> None:
        """`stagger` has each worker's delay by parameter, if the stages differ in that."""
        after, self._stagger = self.after, stagger
        alike = after and self.same_workers and (after.rule, after.stagger) == (self._rule, stagger)
        self.seamless = bool(alike and self._rule.fixed)
        """Whether it goes on with the old versions that the earlier attempt left for it."""
        self.floor = after.floor if after and self.seamless else self.start
        """The updates in the oldest weights that it has."""

    def resume_point(self, ends: Sequence[int]) -> ResumePoint:
        """For when each worker has stopped after that many minibatches."""
        deals = [*self._closed, SamplerState(self._sizes, list(ends))]
        return ResumePoint(deals, self._rule, self._stagger, self.floor)
