"""Where the workers next halt, and whether a checkpoint is due there."""

import math
from collections.abc import Mapping, Sequence

from hetps._sync.staleness import FOREVER
from hetps._train.plan.execution import ExecutionPlan


class StopPoints:
    """Keeps each worker's limit, in `by_worker`, and the time of the next checkpoint.

    A halt does not change the result of a run whose versions are fixed. In any other run it only
    gives the next minibatches fresher weights.
    """

    def __init__(self, plan: ExecutionPlan, saves: bool, clock: float) -> None:
        self._plan, self._rule = plan, plan.strictest_rule
        self._settings = plan.job.checkpoint
        # A resumed run saves at its end too, or resuming again would undo it.
        self.periodic = saves and (self._settings.periodic or bool(plan.attempt.after))
        self.by_worker: list[int] = []
        self.saved(plan.attempt.start, clock)

    def saved(self, ends: Sequence[int], clock: float) -> None:
        """Sets the next checkpoint's round or time."""
        rule, last = self._rule, self._plan.attempt.last
        self._round, self._time, self.asked = FOREVER, math.inf, False
        if not self.periodic:
            return
        self._time = clock + 60 * (self._settings.every_minutes or math.inf)
        done = sum(ends) // len(ends) if rule.bound is None else max(ends)
        if every := self._settings.every_steps:
            self._round = rule.wave_end((done // every + 1) * every)
        # A short last wave cannot be taken back, so a longer run goes on from before it.
        if rule.fixed and done < last - last % rule.wave:
            self._round = min(self._round, last - last % rule.wave)

    def must_ask(self, clock: float, samples: int) -> bool:
        """Whether a checkpoint has come due that no limit provides for. True once for each."""
        if self.asked or not self.periodic:
            return False
        # A limit would make unbounded workers wait for each other, so they stop where they are.
        drifts = self._rule.bound is None and self._round != FOREVER
        counted = drifts and samples >= self._plan.attempt.sampler.samples_through(self._round)
        self.asked = counted or clock >= self._time
        return self.asked

    def checkpoint_due(self, ends: Sequence[int]) -> bool:
        return self.asked or min(ends) >= self._round

    def open(self, next_evaluation: int) -> None:
        """Raises the limits to the next point at which the workers must halt."""
        limit = self._plan.attempt.last
        if self._rule.exact and self._plan.job.train.target_accuracy:
            limit = min(limit, next_evaluation)  # Else timing would decide where the run stops.
        if self._rule.bound is not None:
            limit = min(limit, self._round)
        self.by_worker = [limit] * len(self._plan.layout.workers)

    def narrow(self, positions: Mapping[int, int]) -> None:
        """Lowers the limits to the soonest halt that leaves no worker waiting for another.

        `positions` has the last minibatch that each stage has started.
        """
        started = [0] * len(self.by_worker)
        for rank, role in enumerate(self._plan.layout.stages):
            started[role.worker] = max(started[role.worker], positions[rank])
        soonest = (self._rule.wave_end(position + 1) for position in started)
        ends = [*map(min, self.by_worker, soonest)]
        least = max(ends) if self._rule.lockstep else self._rule.others(max(ends))
        self.by_worker = [max(end, least) for end in ends]
