"""Everything about a run that follows from its job. Every rank derives the same."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from hetps._data.dealer import Dealer
from hetps._devices import Array
from hetps._errors import InputError, count, suggest
from hetps._job.spec import Job, Worker
from hetps._layout import Block, Parameter, Segment, make_blocks, shard_evenly
from hetps._nn.build import starting_values
from hetps._nn.model import Chain, Model, Stage
from hetps._nn.optimizers import Optimizer, learning_rate, make_optimizer
from hetps._partition import balanced_cuts, split_evenly
from hetps._record import FORMAT, BlockInfo, Header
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

    def __init__(self, job: Job, model: Model, samples: int) -> None:
        self.model, self.rule = model, job.rule
        sizes = [worker.batch_size or 0 for worker in job.workers]
        self.dealer = Dealer(samples, sizes, job.data.shuffle, job.train.seed)
        self.minibatches = job.train.steps or (job.train.epochs or 0) * self.dealer.rounds_per_epoch
        self.eval_every = job.train.eval_every or self.dealer.rounds_per_epoch
        self.splits_backward, costs = job.pipeline.schedule == "zero-bubble", cache(model.costs)
        self.job = replace(
            job,
            train=replace(job.train, eval_every=self.eval_every),
            worker=tuple(_with_cuts(job, n, model, costs) for n in range(len(job.worker))),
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
        self.segments = (
            shard_evenly(self.blocks, self.servers)
            if self.servers
            else [[Segment(self.owners[b.index][0], slice(0, b.size))] for b in self.blocks]
        )
        """Where each block's global weights are. Without a server, worker 0's stand for them."""
        self.delays = [[self.rule_of(self.stages[n]).delay for n in ranks] for ranks in self.owners]
        """For each block and worker."""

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
        return [self.model.stage(chunk.layers, self.splits_backward) for chunk in role.chunks]

    def whole(self, worker: int) -> Stage:
        """The whole model, cut as that worker cuts it."""
        return Chain(
            [self.model.stage(p.layers, self.splits_backward) for p in self._parts[worker]]
        )

    def state_of(self, role: StageRole) -> list[Parameter]:
        layers = (self.model.layers[index] for chunk in role.chunks for index in chunk.layers)
        return [part for layer in layers for part in layer.state]

    def role_name(self, rank: int) -> str:
        if rank in self.servers:
            return f"server {rank - self.servers.start}"
        return f"worker {self.stages[rank].worker} stage {self.stages[rank].stage}"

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
        start = starting_values(self.model, self.job.model.init, block.parameters)
        return block.flatten(dict(start))

    def starting_state(self, parts: list[Parameter]) -> dict[str, Array]:
        start = dict(starting_values(self.model, self.job.model.init, parts))
        return {part.name: start[part.name].astype(part.dtype, order="C") for part in parts}

    def corrector(self) -> Corrector | None:
        def rate(worker: int, minibatch: int) -> float:
            peak = learning_rate(self.job.optimizer, minibatch, self.minibatches)
            return peak * self.share(worker, minibatch)

        return Corrector(self.job.optimizer.custom, rate) if self.job.optimizer.custom else None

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


def _with_cuts(job: Job, number: int, model: Model, costs: Callable[[], list[int]]) -> Worker:
    worker, layers = job.worker[number], len(model.layers)
    if (parts := worker.stages * job.chunks(worker)) > layers:
        chunks = f" of {job.chunks(worker)} chunks" * (parts > worker.stages)
        raise InputError(
            f"worker[{number}] has {worker.stages} stages{chunks}, but the model has only "
            f"{count(layers, 'layer')}; give it fewer devices, or use a deeper model."
        )
    if worker.cuts is None:
        cuts = balanced_cuts(costs(), parts) if parts > 1 else ()
    else:
        cuts = tuple(_layer_index(cut, number, model) for cut in worker.cuts)
    if any(first >= stop for first, stop in pairwise([0, *cuts, layers])):
        raise InputError(
            f"worker[{number}].cuts is {list(worker.cuts or ())}, but cuts must rise, and lie from "
            f"1 to {layers - 1} for a model of {count(layers, 'layer')}."
        )
    for name, reach in model.reach.items() if job.pipeline.schedule == "pipedream" else ():
        if any(cut in reach[1:] for cut in cuts):
            raise InputError(
                f'"pipedream" runs each stage on weights of another age, so {name} cannot be tied '
                f'across the stages of worker[{number}]; use "2bw" or "hetpipe".'
            )
    return replace(worker, cuts=cuts)


def _layer_index(cut: int | str, number: int, model: Model) -> int:
    if isinstance(cut, int):
        return cut
    for index, layer in enumerate(model.layers):
        if f"{layer.name}.".startswith(f"{cut}."):
            return index
    paths = (layer.name.split(".") for layer in model.layers if layer.name)
    depth = cut.count(".") + 1
    names = list(dict.fromkeys(".".join(path[:depth]) for path in paths))
    raise InputError(
        f"worker[{number}].cuts: the model cannot be cut at {cut!r}, which is no submodule that "
        f"runs, or lies within a child of a Sequential. {suggest(cut, names)}"
    )
