"""Which minibatches a run makes from its start, or from a resume, and on which samples."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from hetps._core.errors import InputError, count
from hetps._data.sampler import Sampler
from hetps._formats.job import Job
from hetps._sync.staleness import Staleness

Delays = dict[str, list[int]]
"""Each worker's delay by parameter. It is empty unless the stages differ in their delays."""


class SamplerState(NamedTuple):
    """The batch sizes of one set of workers, and how far they came in the data."""

    batch_sizes: list[int]
    ends: list[int]
    """The last minibatch that each worker ran."""


class ResumePoint(msgspec.Struct, frozen=True):
    """How far a run had come at a checkpoint. Its fields' names are stored."""

    deals: list[SamplerState]
    """One for each set of workers that the run has had."""
    rule: Staleness
    stagger: Delays
    floor: list[int]
    """How many updates of each worker the oldest weights in use held."""

    @property
    def ends(self) -> list[int]:
        return self.deals[-1].ends

    @property
    def step(self) -> int:
        """The slowest worker's minibatches, by which its checkpoint is known."""
        return min(self.ends)


class Attempt:
    """The part of a run from its start, or from the resume point `after`, to the job's end.

    If the workers are the same as before, each goes on where it stopped. Otherwise they all start
    at the same minibatch, and share out the samples that are left of the epoch.
    """

    def __init__(
        self, job: Job, rule: Staleness, delays: Delays, samples: int, after: ResumePoint | None
    ) -> None:
        self.after, self.samples, self._rule, self._delays = after, samples, rule, delays
        self.batch_sizes = sizes = [worker.batch_size or 0 for worker in job.workers]
        states = after.deals if after else [SamplerState(sizes, [0] * len(sizes))]
        ends = states[-1].ends
        # Another rule may not allow for the lead that some workers have.
        level = len(set(ends)) == 1 or (after is not None and after.rule == rule)
        self.same_workers = states[-1].batch_sizes == sizes and level
        self._history = states[:-1] if self.same_workers else states
        self.start = ends if self.same_workers else [max(ends)] * len(sizes)
        """For each worker, the number of the minibatch before its first."""
        alike = after and self.same_workers and (after.rule, after.stagger) == (rule, delays)
        self.seamless = bool(alike and rule.fixed)
        """Whether it goes on with the old versions that the earlier attempt left for it."""
        self.floor = after.floor if after and self.seamless else self.start
        """The updates in the oldest weights that it has."""

        order, earlier = (job.data.shuffle, job.train.seed), None
        for state in self._history:
            earlier = (Sampler(samples, state.batch_sizes, *order, earlier), state.ends)
        self.sampler = Sampler(samples, sizes, *order, earlier)
        self._steps = job.train.steps or (job.train.epochs or 0) * self.sampler.rounds_per_epoch
        if job.train.steps:
            skipped = sum(max(ends) - sum(ends) // len(ends) for _, ends in self._history)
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
        """A minibatch's step in the learning-rate schedule, and the schedule's length.

        Both are as if these workers had made the whole run.
        """
        return max(1, minibatch + self._steps - self.last), self._steps

    def resume_point(self, ends: Sequence[int]) -> ResumePoint:
        """The resume point after each worker has stopped at its minibatch in `ends`."""
        states = [*self._history, SamplerState(self.batch_sizes, list(ends))]
        return ResumePoint(states, self._rule, self._delays, self.floor)
