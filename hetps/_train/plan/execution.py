"""The execution plan, which holds the parts together."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from hetps._comm.group import ProcessGroup
from hetps._core.devices import HOST, Array, Device
from hetps._core.devices.offload import FileBackedDevice
from hetps._costmodel.cuts import with_cuts
from hetps._costmodel.job import JobCostModel
from hetps._costmodel.memory_plan import MemoryPlan
from hetps._costmodel.splits import given_splits
from hetps._costmodel.topology import Topology
from hetps._formats.job import Job
from hetps._model.build import starting_values
from hetps._model.costs import OpCost
from hetps._model.interface import Model, Stage
from hetps._model.layout import Block, Parameter
from hetps._model.tensor_parallel.group import TensorParallelGroup
from hetps._sync.hooks import CUSTOM, POLICY, Hook
from hetps._sync.record import FORMAT, BlockInfo, Header
from hetps._sync.staleness import Staleness
from hetps._sync.strategy import strategy_of
from hetps._sync.updates import UpdateRule
from hetps._train.plan.attempt import Attempt, ResumePoint
from hetps._train.plan.layout import RankLayout, StageRole
from hetps._train.plan.stages import StageBuilder


class ExecutionPlan:
    """A job on its model: its parts, and what a rank makes from them as it starts."""

    host: Device = HOST
    """Where arrays are that are on no GPU."""

    def __init__(
        self,
        job: Job,
        model: Model,
        samples: int,
        topology: Topology | None = None,
        after: ResumePoint | None = None,
    ) -> None:
        """With a `topology`, the job is placed there. It goes on from `after`."""
        self.model, self.strategy = model, strategy_of(job)
        self.rule, pipeline = self.strategy.rule, self.strategy.pipeline
        self.attempt = attempt = Attempt(job, self.rule, samples, after)
        self.init = None if after else job.model.init
        """The file of starting weights. A checkpoint has all that was in it."""
        self.costs = JobCostModel(job, model, topology)
        every = job.train.eval_every or attempt.sampler.rounds_per_epoch
        workers = with_cuts(job, model, self.costs)
        self.job = replace(job, train=replace(job.train, eval_every=every), worker=workers)
        """With its cuts filled in."""
        self.layout = layout = RankLayout(self.job, model, pipeline)
        self.updates = UpdateRule(
            job, self.strategy, attempt.sampler, model.fewest_samples, attempt.progress
        )
        pairs = zip(layout.blocks, layout.delays, strict=True) if pipeline.staggers else ()
        attempt.join({each.name: delays for block, delays in pairs for each in block.parameters})

    @property
    def strictest_rule(self) -> Staleness:
        """It asks of other workers no less than any stage does, under any policy."""
        bound = 0 if self.job.sync.policy else self.rule.bound
        return dataclasses.replace(self.rule, delay=min(map(min, self.layout.delays)), bound=bound)

    @cached_property
    def memory(self) -> list[int]:
        """The most bytes that each stage is expected to hold. Refuses a job that does not fit."""
        self.costs.check(stages := [*map(self.memory_plans, self.layout.stages)])
        peaks = [round(sum(each.peak for each in chunks)) for chunks in stages]
        data, has_room = self.job.data, self.spare_room() is HOST
        evaluates = not data.shape and bool(data.name or data.test or data.dataset)
        peaks[0] += sum(self.model.profile.weights) * (evaluates and has_room)
        return peaks

    def memory_plans(self, role: StageRole) -> list[MemoryPlan]:
        """For each chunk."""
        return self.costs.memory_plans(role.config, role.stage)

    def spare_room(self) -> Device:
        """For copies that training itself does not need. Under a budget they lie in files."""
        return FileBackedDevice(self.job.memory.swap_folder) if self.job.memory.budget else HOST

    def stages(self, role: StageRole, group: ProcessGroup | None, device: Device) -> list[Stage]:
        """What runs each of a rank's chunks. A split stage has a `group`."""
        split = self.strategy.pipeline.traits.splits_backward
        builders = [StageBuilder(self.model, chunk, split, device) for chunk in role.chunks]
        if group:
            shares, types = given_splits(role.config, self.model)[role.stage]
            for builder in builders:
                builder.share_with(TensorParallelGroup(group, shares), types)
        plans = self.memory_plans(role) if self.job.memory.saves else [None] * len(builders)
        return [builder.build(each) for builder, each in zip(builders, plans, strict=True)]

    def op_costs(self, role: StageRole) -> list[OpCost]:
        """For each chunk. The collectives of a split stage really run, and so cost nothing here."""
        costs = self.costs.op_costs(role.config, role.stage, role.member)
        return [cost._replace(stalled=0) for cost in costs]

    def starting_weights(self, block: Block) -> Array:
        wanted = (each for each in self.model.parameters if each.name in block.unsharded_names)
        return self.layout.flattened(block, starting_values(self.model, self.init, wanted))

    def starting_state(self, parts: Sequence[Parameter]) -> dict[str, Array]:
        start = dict(starting_values(self.model, self.init, parts))
        return {part.name: start[part.name].astype(part.dtype, order="C") for part in parts}

    def hooks(self, keys: Sequence[str] = (CUSTOM, POLICY)) -> dict[str, Hook]:
        """New ones, for one shard, by their keys."""
        named = {CUSTOM: self.job.optimizer.custom, POLICY: self.job.sync.policy}
        return {key: Hook(reference, key) for key in keys if (reference := named[key])}

    def header(self) -> Header:
        """The first entry of this attempt in the record."""
        layout, attempt = self.layout, self.attempt
        blocks = [
            BlockInfo(
                [parameter.name for parameter in block.parameters],
                [segment.rank for segment in segments] if layout.servers else owners,
            )
            for block, segments, owners in zip(
                layout.blocks, layout.segments, layout.owners, strict=True
            )
        ]
        delays = layout.delays if self.strategy.pipeline.staggers else None
        resumed = (attempt.start, attempt.floor) if attempt.after else (None, None)
        workers, grouping = len(layout.workers), self.strategy.grouping
        return Header(FORMAT, "train", self.rule, workers, blocks, delays, grouping, *resumed)
