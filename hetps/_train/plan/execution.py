"""Everything about a run that follows from its job. Every rank derives the same."""

import dataclasses
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from msgspec.structs import replace

from hetps._comm.transport.base import Transport
from hetps._core.devices import META, Array, Device
from hetps._core.ranges import split_evenly
from hetps._costmodel.cuts import with_cuts
from hetps._costmodel.job import JobCostModel
from hetps._costmodel.memory_plan import MemoryPlan
from hetps._costmodel.splits import given_splits
from hetps._costmodel.topology import Topology
from hetps._formats.job import Job
from hetps._model.build import starting_values
from hetps._model.costs import OpCost
from hetps._model.interface import Model, Stage, StageChain, Weights
from hetps._model.layout import Block, Parameter, Segment, shard_evenly
from hetps._model.memory.loss_scaling import LossScale, LossScaleState
from hetps._model.optimizers import Optimizer, learning_rate, make_optimizer
from hetps._model.tensor_parallel.group import TensorParallelGroup
from hetps._pipeline.schedules.built_in import StagePosition
from hetps._sync.hooks import CUSTOM, POLICY, Corrector, Hook
from hetps._sync.messages import GradientInfo
from hetps._sync.norms import clip_factor
from hetps._sync.record import FORMAT, BlockInfo, Header
from hetps._sync.staleness import Staleness
from hetps._train.plan.attempt import Attempt, ResumePoint
from hetps._train.plan.ownership import Chunk, Ownership
from hetps._train.plan.stages import StageBuilder, plain


@dataclass(frozen=True)
class StageRole:
    worker: int
    stage: int
    member: int
    """Of a split stage. Member 0 leads it, and alone has neighbours, data and state."""
    tp_groups: list[tuple[int, ...]]
    """The ranks of each of the worker's stages."""
    chunks: list[Chunk]

    @property
    def stages(self) -> int:
        return len(self.tp_groups)

    @property
    def tp_group(self) -> tuple[int, ...]:
        return self.tp_groups[self.stage]

    @property
    def place(self) -> int:
        """Among the worker's ranks."""
        return self.tp_group[self.member] - self.tp_groups[0][0]

    @cached_property
    def blocks(self) -> list[Block]:
        return [block for chunk in self.chunks for block in chunk.blocks]

    @property
    def first(self) -> bool:
        return self.stage == 0 and not self.member

    @property
    def last(self) -> bool:
        return self.stage == self.stages - 1 and not self.member


@lru_cache(256)  # Every action asks.
def _pieces(size: int, parts: int) -> Sequence[slice]:
    return tuple(split_evenly(size, parts)) if parts else ()


class ExecutionPlan:
    """Ranks go to the workers' stages in the order of the job, and then to the servers."""

    def __init__(
        self,
        job: Job,
        model: Model,
        samples: int,
        topology: Topology | None = None,
        after: ResumePoint | None = None,
    ) -> None:
        """With a `topology`, the job is seated there. It goes on from `after`."""
        self.model, self.rule, self.budget = model, job.rule, JobCostModel(job, model, topology)
        self.attempt = Attempt(job, samples, after)
        self.init = None if after else job.model.init
        """The file of starting weights. A checkpoint has all that was in it."""
        self.sampler, self.minibatches = self.attempt.sampler, self.attempt.last
        self.eval_every = job.train.eval_every or self.sampler.rounds_per_epoch
        self.splits_backward = job.pipeline.schedule == "zero-bubble"
        self.job = replace(
            job,
            train=replace(job.train, eval_every=self.eval_every),
            worker=with_cuts(job, model, self.budget),
        )
        self.workers = self.job.workers

        self._ownership = ownership = Ownership(self.workers, model)
        self.blocks, self.sharded_parameters = ownership.blocks, ownership.sharded_parameters
        self.stages: list[StageRole] = []
        """The role of each rank that is not a server."""
        for number in range(len(self.workers)):
            self.stages += self._roles(number, len(self.stages))
        self.servers = range(len(self.stages), job.ranks)
        self.owners: list[list[int]] = [[] for _ in self.blocks]
        for rank, role in enumerate(self.stages):
            for block in role.blocks:
                self.owners[block.index].append(rank)
        self.segments = self._segments()
        """Where each block's global weights are. Without a server, worker 0's stand for them."""
        self.delays = [[self.rule_of(self.stages[n]).delay for n in ranks] for ranks in self.owners]
        """For each block and worker."""
        self.seamless = self.attempt.follows_exactly(self._stagger)
        """Whether it goes on with the old versions that the last leg's next minibatches need."""

    @property
    def _stagger(self) -> dict[str, list[int]]:
        """By parameter, each worker's delay, where the stages differ in that."""
        pairs = zip(self.blocks, self.delays, strict=True)
        staggered = self.job.pipeline.schedule == "pipedream"
        return {p.name: delays for block, delays in pairs if staggered for p in block.parameters}

    @property
    def floor(self) -> list[int]:
        return (
            self.attempt.after.floor if self.attempt.after and self.seamless else self.attempt.start
        )

    def milestone(self, ends: Sequence[int]) -> ResumePoint:
        """For when each worker has come to rest after that many minibatches."""
        return ResumePoint(self.attempt.deals(ends), self.rule, self._stagger, self.floor)

    def _roles(self, number: int, first_rank: int) -> Iterator[StageRole]:
        worker, parts = self.workers[number], self._ownership.chunks(number)
        tp_groups = worker.by_stage(range(first_rank, first_rank + worker.ranks))
        for stage, tp_group in enumerate(tp_groups):
            for member in range(len(tp_group)):
                chunks = [part[member] for part in parts[stage :: worker.stages]]
                yield StageRole(number, stage, member, tp_groups, chunks)

    def _segments(self) -> list[list[Segment]]:
        if not self.servers:
            return [[Segment(self.owners[b.index][0], slice(0, b.size))] for b in self.blocks]
        if self.job.sync.sharding == "even":
            return shard_evenly(self.blocks, self.servers)
        hosts, segments = self.job.hosts or [], []
        for block, owners in zip(self.blocks, self.owners, strict=True):
            homes = {hosts[rank] for rank in owners}
            near = [rank for rank in self.servers if hosts[rank] in homes]
            segments += shard_evenly([block], near or self.servers)
        return segments

    @cached_property
    def stepped(self) -> list[list[Segment]]:
        """Under `bsp`, who takes the optimizer's step for which part of each block."""
        if self.servers:
            return self.segments
        pairs = zip(self.blocks, self.owners, strict=True)
        return [[*map(Segment, owners, split_evenly(b.size, len(owners)))] for b, owners in pairs]

    def stepped_by(self, rank: int, block: int) -> slice | None:
        return next((each.span for each in self.stepped[block] if each.rank == rank), None)

    def rule_of(self, role: StageRole) -> Staleness:
        return dataclasses.replace(self.rule, delay=self.job.delay(role.stage, role.stages))

    @property
    def strictest_rule(self) -> Staleness:
        """It asks of other workers no less than any stage does, under any policy."""
        bound = 0 if self.job.sync.policy else self.rule.bound
        return dataclasses.replace(self.rule, delay=min(map(min, self.delays)), bound=bound)

    def place(self, role: StageRole) -> StagePosition:
        minibatches, chunks = self.attempt.minibatches(role.worker), len(role.chunks)
        return StagePosition(role.stage, role.stages, minibatches, self.job.microbatches, chunks)

    def memory_plan(self, role: StageRole) -> list[MemoryPlan]:
        """For each chunk."""
        chunks = [chunk.layers for chunk in role.chunks]
        return self.budget.memory_plan(self.workers[role.worker], role.stage, chunks)

    @cached_property
    def memory(self) -> list[int]:
        """The most bytes that each stage is expected to hold. Refuses a job that does not fit."""
        self.budget.check(stages := [self.memory_plan(role) for role in self.stages])
        peaks = [round(sum(each.peak for each in chunks)) for chunks in stages]
        data, has_room = self.job.data, self.model.computes and not self.job.memory.budget
        evaluates_on_it = (
            has_room and not data.shape and bool(data.name or data.test or data.dataset)
        )
        peaks[0] += sum(self.model.profile.weights) * evaluates_on_it
        return peaks

    def programs(self, role: StageRole, transport: Transport, device: Device) -> list[Stage]:
        model, worker, split = self.model, self.workers[role.worker], self.splits_backward
        if not model.computes:
            return [model.stage(chunk.layers) for chunk in role.chunks]
        programs = [StageBuilder(model, chunk, split, device) for chunk in role.chunks]
        if len(role.tp_group) > 1:
            shares, types = given_splits(worker, model)[role.stage]
            for program in programs:
                program.share_with(TensorParallelGroup(transport, role.tp_group, shares), types)
        memory_plan = self.memory_plan(role) if self.job.memory.saves else [None] * len(programs)
        return [program.build(each) for program, each in zip(programs, memory_plan, strict=True)]

    def op_costs(self, role: StageRole) -> list[OpCost]:
        """For each chunk, what savings and a split make of its passes."""
        op_costs = [OpCost(layers=chunk.layers) for chunk in role.chunks]
        for number, memory_plan in enumerate(
            self.memory_plan(role) if self.job.memory.saves else ()
        ):
            op_costs[number] = op_costs[number]._replace(redone=memory_plan.redone)
        if len(role.tp_group) == 1:
            return op_costs
        splitter = self.budget.pipeline(self.workers[role.worker]).splitter(role.stage)
        shares, shared = splitter.ratios[0].shares, []
        for op_cost, (layers, *_) in zip(op_costs, role.chunks, strict=True):
            computing = (shares * sum(splitter.seconds(index, 1) for index in layers)).max()
            rest = float(splitter.stage(layers.start, layers.stop) - computing)
            stalled = 0 if self.model.computes else max(0, rest) / len(self.budget.workload.works)
            shared.append(op_cost._replace(share=float(shares[role.member]), stalled=stalled))
        return shared

    def parts(self, worker: int) -> list[range]:
        return [leader.layers for leader, *_ in self._ownership.chunks(worker)]

    def unsharded(self, weights: Weights, device: Device | None = None) -> dict[str, Array]:
        """Under the model's own names."""
        shards = {
            each.name for sharded in self.sharded_parameters.values() for each in sharded.shards
        }
        whole = {name: values for name, values in weights.items() if name not in shards}
        if self.model.computes:
            given = (
                each
                for each in self.sharded_parameters.items()
                if each[1].shards[0].name in weights
            )
            whole |= {name: sharded.join(weights, device) for name, sharded in given}
        return whole

    def whole(self, worker: int) -> Stage:
        """The whole model, cut as that worker cuts it."""
        return StageChain(
            [plain(self.model, part, self.splits_backward) for part in self.parts(worker)]
        )

    def state_of(self, role: StageRole) -> list[Parameter]:
        layers = (self.model.layers[index] for chunk in role.chunks for index in chunk.layers)
        return [part for layer in layers for part in layer.state if not role.member]

    def device(self, rank: int) -> str:
        if rank in self.servers:
            return self.job.sync.device
        return str(self.workers[self.stages[rank].worker].each("devices")[self.stages[rank].place])

    def slowdown(self, role: StageRole) -> float:
        return float(self.workers[role.worker].each("slowdown")[role.place])

    def pieces(self, worker: int, minibatch: int) -> Sequence[slice]:
        """A minibatch's micro-batches that are not empty; the empty ones would come last."""
        size = self.sampler.size(worker, minibatch)
        return _pieces(size, min(self.job.microbatches, size // self.model.fewest_samples))

    @property
    def _pools_counts(self) -> bool:
        """Whether the loss is one mean over the whole round."""
        return self.rule.combined and self.job.sync.combine == "mean"

    @property
    def cuts_batches(self) -> bool:
        """Whether the samples that one loss is taken over go through the model in parts."""
        return self.job.microbatches > 1 or (self._pools_counts and len(self.workers) > 1)

    @property
    def warnings(self) -> list[str]:
        """Where the run may differ from a plain loop."""
        found, part = [], "micro-batch" if self.job.microbatches > 1 else "worker's minibatch"
        if self.model.mixing and self.cuts_batches:
            found.append(
                f"{self.model.mixing[0]} mixes the samples of a batch, and here it sees one {part} "
                "at a time, so the result differs from that of one process on whole batches"
            )
        if self.job.checkpoint.periodic or self.attempt.after:
            found += [
                f"the function of {key} has no state_dict() and load_state_dict(), so any state "
                "that it keeps is in no checkpoint, and starts afresh on a resume"
                for key, hook in self.hooks().items()
                if not hook.saves_state
            ]
        return [*found, *self.model.warnings]

    def share(self, worker: int, minibatch: int) -> float:
        """What a worker's update is multiplied by."""
        # Averaging thins an update out over all the workers' copies.
        copies = len(self.workers) if self.job.sync.mode == "groups" else 1
        if self.job.sync.combine == "sum":
            return copies
        return copies * self.sampler.size(worker, minibatch) / self.sampler.round_size(minibatch)

    def divisor(self, worker: int, minibatch: int) -> float:
        """Of the summed loss. For a pushed gradient it has the share too, which saves a pass."""
        size = self.sampler.size(worker, minibatch)
        return size / self.share(worker, minibatch) if self.rule.combined else size

    def lag(self, worker: int, minibatch: int, sees: Sequence[int]) -> float:
        """How many earlier updates these weights lack, as the mean over the workers."""
        counts = [sees[worker]] if self.job.sync.mode == "groups" else sees
        return sum(max(0, minibatch - 1 - seen) for seen in counts) / len(counts)

    def loss_scale(self, worker: int, at: LossScaleState | None) -> LossScale:
        dynamic = self.job.model.dtype == "float16"
        return LossScale(self.rule.delay, dynamic, self.attempt.start[worker], at)

    @property
    def needs_norms(self) -> bool:
        """Whether a worker's stages must learn the norm of its gradient before they update."""
        clips = self.job.optimizer.clip_norm and not self.rule.combined
        return bool(clips) or self.job.model.dtype == "float16"

    def factor(
        self, worker: int, minibatch: int, count: float, norm: float, scale: LossScale
    ) -> float | None:
        """What the next minibatch's gradient is multiplied by; None to leave it out."""
        if not (used := scale.settle(norm)):
            return None
        if count and not self._pools_counts:
            used *= count / self.sampler.size(worker, minibatch)
        limit = None if self.rule.combined else self.job.optimizer.clip_norm
        return (clip_factor(norm / used, limit) if limit else 1) / used

    def rescale(self, round_: int, count: float) -> float:
        """What `bsp` multiplies a round's summed gradient by, once its loss's count is known."""
        return self.sampler.round_size(round_) / count if count and self._pools_counts else 1

    def contribution(
        self,
        optimizer: Optimizer,
        gradient: Array,
        info: GradientInfo,
        weights: Array,
        sees: Sequence[int],
        worker: int,
        minibatch: int,
        factor: float | None,
    ) -> GradientInfo | None:
        """Turns a minibatch's gradient, in place, into what its worker pushes.

        Under `bsp` that is still a gradient, and `info` is returned to go with it.
        """
        if factor is None or not self.sampler.size(worker, minibatch):
            gradient.fill(0)
        else:
            if factor != 1:
                gradient *= factor
            if not self.rule.combined:
                lag, share = self.lag(worker, minibatch, sees), self.share(worker, minibatch)
                optimizer.step(gradient, weights, minibatch, lag, share, unused=info.unused)
        return info if self.rule.combined else None

    def optimizer(self, block: Block, span: slice | None = None) -> Optimizer:
        """For those elements of the block, or for all."""
        first = span.start if span else 0
        spans = {
            parameter.name: slice(max(0, own.start - first), max(0, own.stop - first))
            for parameter, own in block.spans
        }
        return make_optimizer(self.job.optimizer, self._rate, spans)

    def descent(
        self, optimizer: Optimizer, block: Block
    ) -> Callable[[Array, Array, int, Collection[str]], Array]:
        """`bsp`'s step: from a round's summed gradient to the new weights, in its buffer."""
        lag = statistics.fmean(self.delays[block.index]) - 1
        return lambda total, weights, p, unused: optimizer.step(
            total, weights, p, lag, onto=weights, unused=unused
        )

    def _rate(self, minibatch: int) -> float:
        return learning_rate(self.job.optimizer, *self.attempt.progress(minibatch))

    def starting_weights(self, block: Block) -> Array:
        if not self.model.computes:
            return META.empty(block.size, block.dtype)
        wanted = (each for each in self.model.parameters if each.name in block.wholes)
        return self.flattened(block, starting_values(self.model, self.init, wanted))

    def flattened(self, block: Block, wholes: Iterable[tuple[str, Array]]) -> Array:
        """A block's buffer on the host, from arrays under the model's own names."""
        views = block.views(flat := np.empty(block.size, block.dtype))
        for name, values in wholes:
            parts = (
                self.sharded_parameters[name].parts(values)
                if name in self.sharded_parameters
                else {name: values}
            )
            for piece in parts.keys() & views.keys():
                views[piece][...] = parts[piece]
        return flat

    def starting_state(self, parts: list[Parameter]) -> dict[str, Array]:
        start = dict(starting_values(self.model, self.init, parts))
        return {part.name: start[part.name].astype(part.dtype, order="C") for part in parts}

    def hooks(self) -> dict[str, Hook]:
        """New ones, for one shard, by their keys."""
        custom = self.job.optimizer.custom if self.model.computes else None
        named = {CUSTOM: custom, POLICY: self.job.sync.policy}
        return {key: Hook(reference, key) for key, reference in named.items() if reference}

    def corrector(self, hooks: Mapping[str, Hook]) -> Corrector | None:
        def rate(worker: int, minibatch: int) -> float:
            return self._rate(minibatch) * self.share(worker, minibatch)

        return Corrector(hooks[CUSTOM], rate) if CUSTOM in hooks else None

    def header(self) -> Header:
        blocks = [
            BlockInfo(
                [parameter.name for parameter in block.parameters],
                [segment.rank for segment in segments] if self.servers else owners,
            )
            for block, segments, owners in zip(self.blocks, self.segments, self.owners, strict=True)
        ]
        header = Header(FORMAT, "train", self.rule, len(self.workers), blocks)
        header.delays, header.grouping = self.delays if self._stagger else None, self.job.grouping
        if self.attempt.after:
            header.start, header.floor = self.attempt.start, self.floor
        return header
