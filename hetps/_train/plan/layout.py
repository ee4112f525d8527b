"""Which rank plays which role, and holds which weights."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hetps._comm.subgroups import Members
from hetps._core.devices import Array, Device
from hetps._core.ranges import split_evenly
from hetps._formats.job import Job, WorkerConfig
from hetps._model.interface import Model, Weights, state_of
from hetps._model.layout import Block, Parameter, Segment, between_parameters, shard_evenly
from hetps._sync.codecs import is_users
from hetps._sync.strategy import Strategy
from hetps._train.plan.ownership import Chunk, Ownership


@dataclass(frozen=True)
class StageRole:
    """The role of a rank that runs a stage, alone or as one device of a split stage."""

    config: WorkerConfig
    worker: int
    stage: int
    member: int
    """Its index in a split stage. Member 0 leads, and alone has neighbours, data and buffers."""
    ranks_by_stage: list[tuple[int, ...]]
    chunks: list[Chunk]
    state: list[Parameter]
    """Its buffers and frozen parameters."""
    delay: int
    last: bool
    """Whether it computes the loss."""

    @property
    def stages(self) -> int:
        return len(self.ranks_by_stage)

    @property
    def members(self) -> tuple[int, ...]:
        """The ranks of its stage."""
        return self.ranks_by_stage[self.stage]

    @property
    def first(self) -> bool:
        """Whether it reads the data."""
        return self.stage == 0 and not self.member

    @property
    def place(self) -> int:
        """Its number among the worker's ranks."""
        return self.members[self.member] - self.ranks_by_stage[0][0]

    @property
    def slowdown(self) -> float:
        return float(self.config.each("slowdown")[self.place])

    @cached_property
    def blocks(self) -> list[Block]:
        return [block for chunk in self.chunks for block in chunk.blocks]


class RankLayout:
    """Assigns each rank its role, and each block of weights its ranks.

    Ranks go to the workers' stages in the order of the job, and then to the servers.
    """

    def __init__(self, job: Job, model: Model, strategy: Strategy, bucketed: bool) -> None:
        """The job's cuts must have been filled in. With `bucketed`, long blocks are cut up."""
        self._job, self._model, self.workers = job, model, job.workers
        self._pipeline, self._combined = strategy.pipeline, strategy.rule.combined
        all_reduces = self._combined and len(self.workers) > 1 and not job.sync.servers
        self._ownership = ownership = Ownership(
            self.workers, model, self._pipeline, bucketed and all_reduces
        )
        self.bucketed = ownership.bucketed
        self.blocks, self.sharded_parameters = ownership.blocks, ownership.sharded_parameters
        self.stages: list[StageRole] = []
        """The role of each rank that is not a server."""
        for number in range(len(self.workers)):
            self.stages += self._roles(number, len(self.stages))
        self.servers = range(len(self.stages), job.ranks)
        self.owners: list[list[int]] = [[] for _ in self.blocks]
        """For each block, the rank that runs it in each worker."""
        for rank, role in enumerate(self.stages):
            for block in role.blocks:
                self.owners[block.index].append(rank)
        self.segments = self._segments()
        """Where each block's global weights are. Without a server, worker 0's stand for them."""
        if self.servers and (self._combined or is_users(job.sync.compress)):
            self.segments = [
                [s for s in own if s.span.start < s.span.stop] or own[:1]
                for own in self._fitted(self.segments)
            ]
        self.delays = [[self.stages[rank].delay for rank in ranks] for ranks in self.owners]
        """For each block and worker."""

    def _roles(self, number: int, first_rank: int) -> Iterator[StageRole]:
        worker, parts = self.workers[number], self._ownership.chunks(number)
        ranks = worker.by_stage(range(first_rank, first_rank + worker.ranks))
        placement = self._pipeline.placement(worker.stages)
        for stage, delay in enumerate(self._pipeline.delays(worker.stages)):
            own = [part for part, home in zip(parts, placement, strict=True) if home == stage]
            layers = [self._model.layers[index] for leader, *_ in own for index in leader.layers]
            for member in range(len(ranks[stage])):
                chunks = [part[member] for part in own]
                state = [] if member else state_of(layers)
                last = stage == placement[-1] and not member
                yield StageRole(worker, number, stage, member, ranks, chunks, state, delay, last)

    def _segments(self) -> list[list[Segment]]:
        if not self.servers:
            return [[Segment(self.owners[b.index][0], slice(0, b.size))] for b in self.blocks]
        if self._job.sync.sharding == "even":
            return shard_evenly(self.blocks, self.servers)
        hosts, segments = self._job.hosts or [], []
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
        return self._fitted([[*map(Segment, o, split_evenly(b.size, len(o)))] for b, o in pairs])

    def _fitted(self, segments: list[list[Segment]]) -> list[list[Segment]]:
        """An optimizer of PyTorch's steps whole parameters, and the user's codec takes such."""
        is_whole = self._job.optimizer.torch or is_users(self._job.sync.compress)
        return [*map(between_parameters, self.blocks, segments)] if is_whole else segments

    def holders(self, block: Block) -> list[int]:
        """The ranks that add updates to the block's global weights, or to a part of them."""
        return [each.rank for each in self.stepped[block.index]]

    def stepped_by(self, rank: int, block: int) -> slice | None:
        return next((each.span for each in self.stepped[block] if each.rank == rank), None)

    @cached_property
    def process_groups(self) -> Members:
        """The ranks of each group. A split stage's key is its ranks, and a block's is `group_key`.

        Where groups compete for NCCL, the earlier has it; so the larger blocks come first.
        """
        split = {role.members: role.members for role in self.stages if role.member}
        blocks = () if self.servers else sorted(self.blocks, key=lambda block: -block.size)
        return {**split, **{self.group_key(block): self.owners[block.index] for block in blocks}}

    def group_key(self, block: Block) -> int:
        """Under `bsp` blocks go in step, so those that have the same owners share a group."""
        return self.owners.index(self.owners[block.index]) if self._combined else block.index

    def lag(self, block: Block) -> float:
        """Under `bsp`, how many rounds of updates its gradients' weights lack, as a mean."""
        return statistics.fmean(self.delays[block.index]) - 1

    def reads_data(self, rank: int) -> bool:
        return rank not in self.servers and self.stages[rank].first

    def device(self, rank: int) -> str:
        if rank in self.servers:
            return self._job.sync.device
        return str(self.stages[rank].config.each("devices")[self.stages[rank].place])

    def parts(self, worker: int) -> list[range]:
        """The layers of each part into which the worker cuts the model."""
        return [leader.layers for leader, *_ in self._ownership.chunks(worker)]

    def unsharded(self, weights: Weights, device: Device | None = None) -> dict[str, Array]:
        """Joins the shards of split weights on `device`, but for weights that are never saved."""
        sharded = self.sharded_parameters
        shards = {each.name for parameter in sharded.values() for each in parameter.shards}
        return {name: values for name, values in weights.items() if name not in shards} | {
            name: parameter.join(weights, device)
            for name, parameter in sharded.items()
            if parameter.shards[0].name in weights and name not in self._model.unsaved
        }

    def flattened(self, block: Block, wholes: Iterable[tuple[str, Array]]) -> Array:
        """A block's buffer on the host, from arrays under the model's own names."""
        views = block.views(flat := np.empty(block.size, block.dtype))
        for name, values in wholes:
            sharded = self.sharded_parameters.get(name)
            parts = sharded.parts(values) if sharded else {name: values}
            for piece in parts.keys() & views.keys():
                views[piece][...] = parts[piece]
        return flat
