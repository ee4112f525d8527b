"""Everything about a run that follows from its job. Every rank derives the same."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from msgspec.structs import replace

from hetps._data.dealer import Dealer
from hetps._devices import Array
from hetps._errors import InputError, count
from hetps._job.spec import Job, Worker
from hetps._layout import Block, Segment, make_blocks, shard_evenly
from hetps._nn.build import starting_weights
from hetps._nn.model import Model
from hetps._nn.optimizers import Optimizer, make_optimizer
from hetps._partition import balanced_cuts, split_evenly
from hetps._record import FORMAT, BlockInfo, Header


@dataclass(frozen=True)
class StageRole:
    worker: int
    stage: int
    stages: int
    layers: range
    blocks: list[Block]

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
        self.job = replace(
            job,
            train=replace(job.train, eval_every=self.eval_every),
            worker=tuple(_with_cuts(table, n, model) for n, table in enumerate(job.worker)),
        )
        self.workers = self.job.workers

        before = [0, *accumulate(len(layer.parameters) for layer in model.layers)]
        cuts = {before[cut] for worker in self.workers for cut in worker.cuts or ()}
        self.blocks = make_blocks(model.parameters, cuts)
        starts = [0, *accumulate(len(block.parameters) for block in self.blocks)]
        self.stages = [
            StageRole(
                number,
                stage,
                worker.stages,
                range(first, stop),
                [b for b in self.blocks if before[first] <= starts[b.index] < before[stop]],
            )
            for number, worker in enumerate(self.workers)
            for stage, (first, stop) in enumerate(
                pairwise([0, *(worker.cuts or ()), len(model.layers)])
            )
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
        """Where each block's global weights are. Under all-reduce, worker 0's stand for them."""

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
        if self.job.sync.combine == "sum":
            return 1.0
        return self.dealer.size(worker, minibatch) / self.dealer.round_size(minibatch)

    def contribution(
        self, optimizer: Optimizer, gradient: Array, weights: Array, worker: int, minibatch: int
    ) -> Array:
        """Turns a minibatch's gradient, in place, into what its worker pushes."""
        if not self.dealer.size(worker, minibatch):
            gradient.fill(0)
        elif self.rule.combined:
            gradient *= self.share(worker, minibatch)
        else:
            optimizer.step(gradient, weights, minibatch, self.share(worker, minibatch))
        return gradient

    def optimizer(self) -> Optimizer:
        return make_optimizer(self.job.optimizer, self.minibatches)

    def starting_weights(self, block: Block) -> Array:
        return starting_weights(self.model, self.job.model.init, block)

    def header(self) -> Header:
        blocks = [
            BlockInfo(
                [parameter.name for parameter in block.parameters],
                [segment.rank for segment in segments] if self.servers else owners,
            )
            for block, segments, owners in zip(self.blocks, self.segments, self.owners, strict=True)
        ]
        return Header(FORMAT, "train", self.rule, len(self.workers), blocks)


def _with_cuts(worker: Worker, number: int, model: Model) -> Worker:
    layers = len(model.layers)
    if worker.stages > layers:
        raise InputError(
            f"worker[{number}] has {worker.stages} stages, but the model has only "
            f"{count(layers, 'layer')}; give it fewer devices, or use a deeper model."
        )
    if worker.cuts is None:
        costs = [layer.cost for layer in model.layers]
        return replace(worker, cuts=balanced_cuts(costs, worker.stages))
    if any(first >= stop for first, stop in pairwise([0, *worker.cuts, layers])):
        raise InputError(
            f"worker[{number}].cuts is {list(worker.cuts)}, but cuts must rise, and lie from 1 to "
            f"{layers - 1} for a model of {count(layers, 'layer')}."
        )
    return worker
