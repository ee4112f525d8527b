"""Everything about a run that follows from its job. Every rank derives the same."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from hetps._cluster.demand import Demand
from hetps._cluster.site import Site
from hetps._data.dealer import Dealer
from hetps._devices import NOWHERE, Array
from hetps._job.spec import Job
from hetps._layout import Block, Parameter, Segment, make_blocks, shard_evenly
from hetps._nn.build import starting_values
from hetps._nn.model import Chain, Model, Stage
from hetps._nn.optimizers import Optimizer, learning_rate, make_optimizer
from hetps._nn.recompute import Recomputed
from hetps._partition import split_evenly
from hetps._record import FORMAT, BlockInfo, Header
from hetps._runtime.cuts import with_cuts
from hetps._schedules import Place
from hetps._server.hooks import Corrector
from hetps._staleness import Staleness


class Chunk(NamedTuple):
    layers: range
    blocks: list[Block]


@dataclass(frozen=True)
class StageRole:
    worker: int
    stage: int
    stages: int
    chunks: list[Chunk]

    @cached_property
    def blocks(self) -> list[Block]:
        return [block for chunk in self.chunks for block in chunk.blocks]

    @property
    def first(self) -> bool:
        return self.stage == 0

    @property
    def last(self) -> bool:
        return self.stage == self.stages - 1


class Blueprint:
    """Ranks go to the workers' stages in the order of the job, and then to the servers."""

    def __init__(self, job: Job, model: Model, samples: int, site: Site | None = None) -> None:
        """With a `site`, the job is seated there."""
        self.model, self.site, self.rule, self.demand = model, site, job.rule, Demand.of(job)
        sizes = [worker.batch_size or 0 for worker in job.workers]
        self.dealer = Dealer(samples, sizes, job.data.shuffle, job.train.seed)
        self.minibatches = job.train.steps or (job.train.epochs or 0) * self.dealer.rounds_per_epoch
        self.eval_every = job.train.eval_every or self.dealer.rounds_per_epoch
        self.splits_backward = job.pipeline.schedule == "zero-bubble"
        self.job = replace(
            job,
            train=replace(job.train, eval_every=self.eval_every),
            worker=with_cuts(job, model, site),
        )
        self.workers = self.job.workers

        before = [0, *accumulate(len(layer.parameters) for layer in model.layers)]
        edges = [[0, *map(int, worker.cuts or ()), len(model.layers)] for worker in self.workers]
        self.blocks = make_blocks(model.parameters, {before[cut] for own in edges for cut in own})
        starts = [0, *accumulate(len(block.parameters) for block in self.blocks)]

        def chunk(first: int, stop: int) -> Chunk:
            blocks = [b for b in self.blocks if before[first] <= starts[b.index] < before[stop]]
            return Chunk(range(first, stop), blocks)

        self._parts = [[chunk(*edge) for edge in pairwise(own)] for own in edges]
        self.stages = [
            StageRole(number, stage, worker.stages, self._parts[number][stage :: worker.stages])
            for number, worker in enumerate(self.workers)
            for stage in range(worker.stages)
        ]
        """The role of each rank that is not a server."""
        self.servers = range(len(self.stages), job.ranks)
        self.owners: list[list[int]] = [[] for _ in self.blocks]
        for rank, role in enumerate(self.stages):
            for block in role.blocks:
                self.owners[block.index].append(rank)
        self.segments = self._segments()
        """Where each block's global weights are. Without a server, worker 0's stand for them."""
        self.delays = [[self.rule_of(self.stages[n]).delay for n in ranks] for ranks in self.owners]
        """For each block and worker."""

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

    def rule_of(self, role: StageRole) -> Staleness:
        return dataclasses.replace(self.rule, delay=self.job.delay(role.stage, role.stages))

    @property
    def strictest_rule(self) -> Staleness:
        """It asks of other workers no less than any stage does, under any policy."""
        bound = 0 if self.job.sync.policy else self.rule.bound
        return dataclasses.replace(self.rule, delay=min(map(min, self.delays)), bound=bound)

    def place(self, role: StageRole) -> Place:
        minibatches, chunks = range(1, self.minibatches + 1), len(role.chunks)
        return Place(role.stage, role.stages, minibatches, self.job.microbatches, chunks)

    def programs(self, role: StageRole) -> list[Stage]:
        return [self._program(chunk.layers) for chunk in role.chunks]

    def _program(self, layers: range) -> Stage:
        stage = self.model.stage(layers, self.splits_backward)
        if not self.job.memory.recompute:
            return stage
        state = (part.name for index in layers for part in self.model.layers[index].state)
        return Recomputed(stage, [name for name in state if name not in self.model.frozen])

    def parts(self, worker: int) -> list[range]:
        return [chunk.layers for chunk in self._parts[worker]]

    def whole(self, worker: int) -> Stage:
        """The whole model, cut as that worker cuts it."""
        return Chain([self.model.stage(part, self.splits_backward) for part in self.parts(worker)])

    def state_of(self, role: StageRole) -> list[Parameter]:
        layers = (self.model.layers[index] for chunk in role.chunks for index in chunk.layers)
        return [part for layer in layers for part in layer.state]

    def device(self, rank: int) -> str:
        if rank in self.servers:
            return self.job.sync.device
        return self.workers[self.stages[rank].worker].devices[self.stages[rank].stage]

    def pieces(self, worker: int, minibatch: int) -> list[slice]:
        """A minibatch's micro-batches that are not empty; the empty ones would come last."""
        size = self.dealer.size(worker, minibatch)
        return split_evenly(size, self.job.microbatches)[:size]

    def share(self, worker: int, minibatch: int) -> float:
        """What a worker's update is multiplied by."""
        # Averaging thins an update out over all the workers' copies.
        copies = len(self.workers) if self.job.sync.mode == "groups" else 1
        if self.job.sync.combine == "sum":
            return copies
        return copies * self.dealer.size(worker, minibatch) / self.dealer.round_size(minibatch)

    def contribution(
        self,
        optimizer: Optimizer,
        gradient: Array,
        weights: Array,
        worker: int,
        minibatch: int,
        clip: float,
    ) -> Array:
        """Turns a minibatch's gradient, in place, into what its worker pushes."""
        if not self.dealer.size(worker, minibatch):
            gradient.fill(0)
        elif self.rule.combined:
            gradient *= self.share(worker, minibatch)
        else:
            if clip != 1:
                gradient *= clip
            optimizer.step(gradient, weights, minibatch, self.share(worker, minibatch))
        return gradient

    def optimizer(self) -> Optimizer:
        return make_optimizer(self.job.optimizer, self.minibatches)

    def starting_weights(self, block: Block) -> Array:
        if not self.model.computes:
            return NOWHERE.empty(block.size, block.dtype)
        start = starting_values(self.model, self.job.model.init, block.parameters)
        return block.flatten(dict(start))

    def starting_state(self, parts: list[Parameter]) -> dict[str, Array]:
        start = dict(starting_values(self.model, self.job.model.init, parts))
        return {part.name: start[part.name].astype(part.dtype, order="C") for part in parts}

    def corrector(self) -> Corrector | None:
        def rate(worker: int, minibatch: int) -> float:
            peak = learning_rate(self.job.optimizer, minibatch, self.minibatches)
            return peak * self.share(worker, minibatch)

        custom = self.job.optimizer.custom
        return Corrector(custom, rate) if custom and self.model.computes else None

    def header(self) -> Header:
        blocks = [
            BlockInfo(
                [parameter.name for parameter in block.parameters],
                [segment.rank for segment in segments] if self.servers else owners,
            )
            for block, segments, owners in zip(self.blocks, self.segments, self.owners, strict=True)
        ]
        delays = self.delays if self.job.pipeline.schedule == "pipedream" else None
        return Header(
            FORMAT, "train", self.rule, len(self.workers), blocks, delays, self.job.grouping
        )
