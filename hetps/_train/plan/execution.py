"""The execution plan, which holds the parts together."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property, partial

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
from hetps._model.interface import Model, Stage, StageChain
from hetps._model.layout import Block, Parameter
from hetps._model.tensor_parallel.group import TensorParallelGroup
from hetps._sync.compression import Compressor
from hetps._sync.hooks import CUSTOM, POLICY, Hook
from hetps._sync.record import FORMAT, BlockInfo, Header
from hetps._sync.staleness import Staleness
from hetps._sync.strategy import strategy_of
from hetps._sync.updates import UpdateRule
from hetps._train.plan.attempt import Attempt, ResumePoint
from hetps._train.plan.layout import RankLayout, StageRole
from hetps._train.plan.stages import StageBuilder, plain


class ExecutionPlan:
    """A job applied to its model: all that a rank needs to know to play its role.

    It holds the plan's parts, and makes the stages, starting weights and hooks that a rank starts
    with.
    """

    host: Device = HOST
    """The device of the arrays that are on no GPU."""
    _hook_keys: Sequence[str] = (CUSTOM, POLICY)

    def __init__(
        self,
        job: Job,
        model: Model,
        samples: int,
        topology: Topology | None = None,
        after: ResumePoint | None = None,
        bucketed: bool = True,
    ) -> None:
        """With a `topology`, the job is placed there. It goes on from `after`."""
        self.model, self.strategy = model, strategy_of(job)
        self.rule, pipeline = self.strategy.rule, self.strategy.pipeline
        self.init = None if after else job.model.init
        """The file of starting weights. A checkpoint has all that was in it."""
        self.costs = JobCostModel(job, model, topology)
        job = replace(job, worker=with_cuts(job, model, self.costs))
        self.layout = layout = RankLayout(job, model, self.strategy, bucketed)
        pairs = zip(layout.blocks, layout.delays, strict=True) if pipeline.staggers else ()
        delays = {each.name: by_worker for block, by_worker in pairs for each in block.parameters}
        self.attempt = attempt = Attempt(job, self.rule, delays, samples, after)
        every = job.train.eval_every or attempt.sampler.rounds_per_epoch
        self.job = replace(job, train=replace(job.train, eval_every=every))
        """The job with its cuts and `eval_every` filled in."""
        fewest = model.fewest_samples
        self.updates = UpdateRule(job, self.strategy, attempt.sampler, fewest, attempt.progress)

    @property
    def strictest_rule(self) -> Staleness:
        """A rule that asks no less of other workers than any stage's does, under any policy."""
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
        if self.model.is_large:  # It reads the whole model from files, a tensor at a time.
            peaks[0] += max(each.nbytes for each in (*self.model.parameters, *self.model.state))
        return peaks

    def memory_plans(self, role: StageRole) -> list[MemoryPlan]:
        """What each of a rank's chunks recomputes and offloads."""
        return self.costs.memory_plans(role.config, role.stage)

    def spare_room(self) -> Device:
        """The device for copies that training does not need. If memory is short, in files."""
        is_short = self.job.memory.budget or self.model.is_large
        return FileBackedDevice(self.job.memory.swap_folder) if is_short else HOST

    def stages(self, role: StageRole, group: ProcessGroup | None, device: Device) -> list[Stage]:
        """What runs each of a rank's chunks. A split stage has a `group`."""
        split = self.strategy.pipeline.traits.splits_backward
        builder = partial(StageBuilder, self.model, split, device)
        if group:
            shares, types = given_splits(role.config, self.model)[role.stage]
            builder = partial(builder, TensorParallelGroup(group, shares), types)
        plans = self.memory_plans(role) if self.job.memory.saves else [None] * len(role.chunks)
        return [builder().build(*each) for each in zip(role.chunks, plans, strict=True)]

    def serial_model(self, worker: int) -> Stage:
        """The whole model as one stage, made of the parts into which a worker cuts it."""
        split = self.strategy.pipeline.traits.splits_backward
        return StageChain([plain(self.model, part, split) for part in self.layout.parts(worker)])

    def op_costs(self, role: StageRole) -> list[OpCost]:
        """The cost of each chunk, without a split stage's collectives, since those really run."""
        costs = self.costs.op_costs(role.config, role.stage, role.member)
        return [cost._replace(stalled=0) for cost in costs]

    def emulated_time(self, rank: int) -> Callable[[OpCost], float] | None:
        """How long a rank's work takes before its slowdown, if that is not to be measured."""
        if self.job.train.emulation == "measured" or rank in self.layout.servers:
            return None
        role = self.layout.stages[rank]
        device = self.costs.pipeline(role.config).placements[role.stage].members[role.member]
        return self.costs.topology.costs_of(device).seconds

    def starting_weights(self, block: Block) -> Array:
        wanted = (each for each in self.model.parameters if each.name in block.unsharded_names)
        return self.layout.flattened(block, starting_values(self.model, self.init, wanted))

    def starting_state(self, parts: Sequence[Parameter]) -> dict[str, Array]:
        start = dict(starting_values(self.model, self.init, parts))
        return {part.name: start[part.name].astype(part.dtype, order="C") for part in parts}

    def base_weights(self) -> dict[str, Array]:
        """The frozen model under adapters, as the model holds it. No stage need send that."""
        return {
            p.name: self.model.initial(p) for p in self.model.state if p.name in self.model.base
        }

    def hooks(self) -> dict[str, Hook]:
        """New instances of the job's hooks, for one server shard, by their keys in the job."""
        named = {CUSTOM: self.job.optimizer.custom, POLICY: self.job.sync.policy}
        hooks = {key: Hook.named(name, key) for key in self._hook_keys if (name := named[key])}
        return hooks | self.strategy.mode.hooks(self.job.sync)

    def compressor(self, block: Block, device: Device) -> Compressor | None:
        """A new one for a worker's block, if the job compresses."""
        compress, segments = self.job.sync.compress, self.layout.segments[block.index]
        return None if compress == "none" else Compressor(compress, block, segments, device)

    def header(self) -> Header:
        """The first entry of this attempt in the record."""
        layout, attempt = self.layout, self.attempt
        names = ([parameter.name for parameter in block.parameters] for block in layout.blocks)
        blocks = [*map(BlockInfo, names, map(layout.holders, layout.blocks))]
        delays = layout.delays if self.strategy.pipeline.staggers else None
        start, floor = (attempt.start, attempt.floor) if attempt.after else (None, None)
        fields = (self.rule, len(layout.workers), blocks, delays, self.strategy.grouping)
        return Header(FORMAT, "train", *fields, start, floor, layout.bucketed)
