"""What a job's schedule, sync mode and optimizer ask of a stage, in work and in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from hetps._formats.job import Job
from hetps._model.costs import ADD, OpCost, Pass
from hetps._pipeline.actions import Action, Work
from hetps._pipeline.schedule import Pipeline
from hetps._sync.compression import DECODE, ENCODE
from hetps._sync.strategy import strategy_of
from hetps._sync.updates import step_traffic


@dataclass(frozen=True)
class StageWorkload:
    """The passes that a stage runs, and the extra copies and memory traffic of its weights.

    Copies and traffic are in multiples of the stage's weights, so they hold for any cuts.
    """

    pipeline: Pipeline
    recompute: bool
    update_traffic: float
    copies: int
    """Besides the versions of the minibatches in flight."""

    @classmethod
    def of(cls, job: Job) -> "StageWorkload":
        (pipeline, _, rule, grouping), optimizer = strategy_of(job), job.optimizer
        traffic: float = 0 if rule.combined else step_traffic(optimizer)
        # The gradient; and the part being added to it, whose buffer then takes the next snapshot.
        copies = 1 + (pipeline.microbatches > 1 or job.sync.servers != 0 or bool(grouping))
        if rule.global_threshold != 0:
            copies += 1 + (pipeline.microbatches > 1)  # Snapshots now come while passes run.
        if not rule.combined and rule.global_threshold != 0:
            traffic += ADD * (2 - 1 / rule.wave)  # Into the wave's sum, and into a version.
            copies += 2 + (rule.wave > 1)  # Pushes that no snapshot has yet, and that sum.
        if job.sync.compress != "none":
            traffic += (2 * ADD + 2 + ENCODE + 2 * DECODE) / rule.wave  # A push, and a pull.
            copies += 3  # The residual, the next one, and the push as the server will see it.
        if not (rule.combined and job.sync.servers):
            copies += optimizer.buffers
        return cls(pipeline, bool(job.memory.recompute), traffic, copies)

    def pass_of(self, work: Work) -> Pass:
        if work is Work.BACKWARD:
            return "to_inputs" if self.pipeline.traits.splits_backward else "backward"
        return "forward" if work is Work.FORWARD else "to_weights"

    @property
    def works(self) -> Sequence[Work]:
        """The actions of one micro-batch. The last of them yields the weights' gradients."""
        return [Work.FORWARD, Work.BACKWARD, *[Work.WEIGHTS] * self.pipeline.traits.splits_backward]

    @property
    def passes(self) -> list[Pass]:
        """The passes of one micro-batch, with the forward pass twice if it is recomputed."""
        return [*map(self.pass_of, [*self.works, *[Work.FORWARD] * self.recompute])]

    def op_cost(self, action: Action, samples: int, weights: int, chunk: OpCost) -> OpCost:
        """One action's cost. `weights` are the bytes that it touches; `chunk` has its layers."""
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
        """The memory traffic of a minibatch's update and gradient accumulation."""
        return self.update_traffic + ADD * (self.pipeline.microbatches - 1)
