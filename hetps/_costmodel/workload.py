"""What a job's schedule, sync mode and optimizer ask of a stage, in work and in memory."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from hetps._formats.job import Job, OptimizerConfig
from hetps._model.costs import ADD, OpCost, Pass
from hetps._pipeline.schedules.built_in import SCHEDULES, Action, StagePosition, Work


def step_traffic(optimizer: OptimizerConfig) -> int:
    """The arrays that an optimizer's step reads and writes, each the size of the weights."""
    decay = 5 * bool(optimizer.weight_decay)
    return decay + (2 + 5 * bool(optimizer.momentum) if optimizer.name == "sgd" else 25)


@dataclass(frozen=True)
class StageWorkload:
    """Copies and traffic are in multiples of a stage's weights."""

    schedule: str
    in_flight: int
    microbatches: int
    recompute: bool
    update_traffic: float
    copies: int
    """Besides the versions of the minibatches in flight."""

    @classmethod
    def of(cls, job: Job) -> "StageWorkload":
        rule, optimizer, schedule = job.rule, job.optimizer, job.pipeline.schedule or ""
        traffic: float = 0 if rule.combined else step_traffic(optimizer)
        # The gradient; and the part being added to it, whose buffer then takes the next snapshot.
        copies = 1 + (job.microbatches > 1 or job.sync.servers != 0 or bool(job.grouping))
        if rule.global_threshold != 0:
            copies += 1 + (job.microbatches > 1)  # Snapshots now come while passes run.
        if not rule.combined and rule.global_threshold != 0:
            traffic += ADD * (2 - 1 / rule.wave)  # Into the wave's sum, and into a version.
            copies += 2 + (rule.wave > 1)  # Pushes that no snapshot has yet, and that sum.
        if not (rule.combined and job.sync.servers):
            copies += bool(optimizer.momentum) if optimizer.name == "sgd" else 2
        recompute = bool(job.memory.recompute)
        return cls(schedule, job.pipeline.Nm or 1, job.microbatches, recompute, traffic, copies)

    def pass_of(self, work: Work) -> Pass:
        if work is Work.BACKWARD:
            return "to_inputs" if self.schedule == "zero-bubble" else "backward"
        return "forward" if work is Work.FORWARD else "to_weights"

    @property
    def works(self) -> Sequence[Work]:
        """What a micro-batch takes. The last of them yields the weights' gradients."""
        return (Work.FORWARD, Work.BACKWARD, Work.WEIGHTS)[: 2 + (self.schedule == "zero-bubble")]

    @property
    def passes(self) -> list[Pass]:
        """All that a micro-batch takes."""
        return [*map(self.pass_of, [*self.works, *[Work.FORWARD] * self.recompute])]

    def op_cost(self, action: Action, samples: int, weights: int, chunk: OpCost) -> OpCost:
        """`weights` are the bytes of those that the action is about; `chunk` has its layers."""
        if action.work is Work.UPDATE:
            return OpCost(traffic=self.update_traffic * weights)
        if not samples:
            return OpCost()
        accumulates = action.microbatch > 0 and action.work is self.works[-1]
        return chunk._replace(
            passes=(self.pass_of(action.work),),
            samples=samples,
            traffic=ADD * weights * accumulates,
            redone=chunk.redone * (action.work is Work.BACKWARD),
        )

    @property
    def traffic(self) -> float:
        """Of all of a minibatch's actions."""
        return self.update_traffic + ADD * (self.microbatches - 1)

    def held(self, stage: int, stages: int, chunks: int = 1) -> tuple[int, int]:
        """The most versions, and micro-batches of one chunk, that a stage keeps at once."""
        if self.schedule == "hetpipe":
            # The last stage's backward pass is ready as soon as its forward pass has ended.
            return (1, 1) if stage == stages - 1 else (self.in_flight,) * 2
        return _held(self.schedule, stage, stages, self.microbatches, chunks, self.works[-1])


@functools.cache
def _held(
    schedule: str, stage: int, stages: int, microbatches: int, chunks: int, frees: Work
) -> tuple[int, int]:
    """Read off the schedule itself, which fixes the order of the actions."""
    minibatches = range(1, 3 + (stages if microbatches == 1 else 0))
    (queue,) = SCHEDULES[schedule](StagePosition(stage, stages, minibatches, microbatches, chunks))
    actions = list(queue)
    starts = (a[0::2] == (Work.FORWARD, 0) and a.chunk == 0 for a in actions)
    versions = (new - (a.work is Work.UPDATE) for new, a in zip(starts, actions, strict=True))
    tapes = ((a.work is Work.FORWARD) - (a.work is frees) for a in actions)
    return max(accumulate(versions)), max(accumulate(tapes))
