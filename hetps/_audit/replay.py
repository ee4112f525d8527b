"""Recomputes a run in one process, from nothing but its job, its data and its record.

There is no pipeline, server or rule here: each minibatch runs through the whole model on the sum
of the updates that the record names. Sums are taken in the run's order. Training magnifies any
difference in rounding, so only the very same arithmetic can vouch for a long run.
"""

from collections import deque

from hetps._audit.block_replay import BlockReplay, BlockStart, ReplayedPush, block_replays
from hetps._audit.history import History
from hetps._core.devices import HOST, Array
from hetps._data.dataset import DataSplit
from hetps._model.gradients import GradientAccumulator
from hetps._model.interface import Activations, PassContext
from hetps._model.layout import Block, named
from hetps._model.tensor_parallel.sharded import ShardedStage
from hetps._sync.messages import GradientInfo
from hetps._sync.norms import norm, square
from hetps._sync.record import Use
from hetps._train.checkpoint.state_dict import (
    OPTIMIZER,
    PAST,
    Counters,
    FullStateDict,
    LocalStateDict,
)
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.plan.stages import whole

_SNAPSHOT, _SUM = f"{PAST}snapshot ", f"{PAST}sum "


class ImpossibleOrder(Exception):
    """Minibatches saw each other's updates, so none can have been first."""


def replay(
    plan: ExecutionPlan, feed: DataSplit, history: History, full_state: FullStateDict | None
) -> FullStateDict:
    """What a leg makes of what the one before left. No checkpoint is read, so this proves them too.

    The history must have passed its checks.
    """
    workers = [
        _WorkerReplay(plan, feed, history, n, full_state) for n in range(len(history.totals))
    ]
    starts = [workers[0].start(block) for block in plan.layout.blocks]
    weights = block_replays(plan, history, starts)
    while busy := [worker for worker in workers if worker.uses]:
        if not sum(worker.try_next(weights) for worker in busy):
            use = busy[0].uses[0]
            raise ImpossibleOrder(
                f"minibatch {use.minibatch} of worker {use.worker} saw updates that were "
                "made after its own"
            )
    for block in weights:
        block.reach(None)
    final = named(plan.layout.blocks, (block.values for block in weights))
    left = [worker.local_state() for worker in workers]
    for index, block in enumerate(weights):
        left[0].add(index, _SNAPSHOT, {str(n): values for n, values in block.outlasting.items()})
    for each, start in zip(plan.layout.blocks, starts, strict=True):
        for segment, hooks in zip(plan.layout.segments[each.index], start.hooks, strict=True):
            (shard := LocalStateDict()).add_hooks(each.index, hooks)
            for slot, values in shard.blocks[each.index].items():
                left[0].add_segment(each, segment.span, slot, values, HOST.empty)
    return FullStateDict(
        plan.model.for_saving(plan.layout.unsharded(final) | workers[0].state),
        [local_state.by_name(plan) for local_state in left],
        [local_state.counters for local_state in left],
    )


class _WorkerReplay:
    def __init__(
        self,
        plan: ExecutionPlan,
        feed: DataSplit,
        history: History,
        number: int,
        full_state: FullStateDict | None,
    ) -> None:
        self._plan, self._feed, self._history = plan, feed, history
        self._number, self._rule, self._full_state = number, history.header.rule, full_state
        blocks, state = plan.layout.blocks, plan.model.state
        self._inherited = had = (
            full_state.for_worker(plan, number, blocks, state) if full_state else LocalStateDict()
        )
        split = plan.strategy.pipeline.traits.splits_backward
        self._model = whole(plan.model, plan.layout.parts(number), split)
        if plan.layout.sharded_parameters:
            self._model = ShardedStage(self._model, plan.layout.sharded_parameters)
        self._scale = had.loss_scale(plan, number)
        self.state = plan.starting_state(state) | {n: v.copy() for n, v in had.state.items()}
        self._optimizers = [had.optimizer(plan, block, HOST) for block in blocks]
        self._sums = [{int(p): v for p, v in had.take(block, _SUM).items()} for block in blocks]
        """Per block and minibatch: its update plus the earlier ones of its wave."""
        self.uses = deque(use for use in history.forward if use.worker == number)

    def start(self, block: Block) -> BlockStart:
        plan, full_state, starts = self._plan, self._full_state, self._history.header.starts
        values = full_state.weights_of(plan, block) if full_state else plan.starting_weights(block)
        older = self._inherited.take(block, _SNAPSHOT).items()
        snapshots = {(int(n),) * len(starts): each for n, each in older} | {tuple(starts): values}
        spans = (segment.span for segment in plan.layout.segments[block.index])
        shards = (full_state.for_shard(plan, block, span) if full_state else {} for span in spans)
        hooks = [LocalStateDict({block.index: own}).hooks(plan, block, HOST) for own in shards]
        return BlockStart(values, snapshots, self._optimizers[block.index], hooks)

    def local_state(self) -> LocalStateDict:
        counters = Counters.of(self._optimizers, self._scale.state)
        local_state = LocalStateDict(state=dict(self.state), counters=counters)
        for index, (optimizer, sums) in enumerate(zip(self._optimizers, self._sums, strict=True)):
            local_state.add(index, OPTIMIZER, optimizer.state)
            if self._rule.fixed:
                local_state.add(index, _SUM, {str(p): each for p, each in sums.items()})
        return local_state

    def try_next(self, weights: list[BlockReplay]) -> bool:
        states = [self._history.snapshot_of(self.uses[block]) for block in range(len(weights))]
        if not all(block.reach(state) for block, state in zip(weights, states, strict=True)):
            return False
        uses, settings = [self.uses.popleft() for _ in weights], self._plan.job.optimizer
        versions = [
            self._version(block.take(state), use)
            for block, state, use in zip(weights, states, uses, strict=True)
        ]
        plan, minibatch = self._plan, uses[0].minibatch
        found = self._gradients(versions, minibatch)
        gradients = [*map(found.total, plan.layout.blocks)]
        size = norm(map(square, gradients)) if plan.updates.needs_norms else 0
        factor = plan.updates.factor(self._number, minibatch, found.count, size, self._scale)
        for block, update in enumerate(gradients):
            optimizer, sums = self._optimizers[block], self._sums[block]
            info = plan.updates.contribution(
                optimizer,
                update,
                GradientInfo(found.count, found.unused(plan.layout.blocks[block])),
                versions[block],
                uses[block].sees,
                self._number,
                minibatch,
                factor,
            )
            goes_on = (minibatch - 1) % self._rule.wave and minibatch - 1 in sums
            sums[minibatch] = sums[minibatch - 1] + update if goes_on else update
            if minibatch % self._rule.wave == 0 or not self.uses:
                stale = versions[block] if settings.custom else None
                pushed = ReplayedPush(sums[minibatch], uses[block], stale, info)
                weights[block].pushes[self._number].append(pushed)
        return True

    def _version(self, values: Array, use: Use) -> Array:
        own, sums = use.sees[use.worker], self._sums[use.block]
        for _, last in self._rule.waves(use.pulled, own):
            values = values + sums[last]
        for spent in [p for p in sums if p <= use.pulled]:
            del sums[spent]
        return values

    def _gradients(self, versions: list[Array], minibatch: int) -> GradientAccumulator:
        plan, rows = self._plan, self._plan.attempt.sampler.rows(self._number, minibatch)
        weights, sums = named(plan.layout.blocks, versions) | self.state, GradientAccumulator(HOST)
        if not len(rows):
            return sums
        inputs, targets = self._feed.batch(rows, minibatch)
        divisor, scale = plan.updates.divisor(self._number, minibatch), self._scale.of(minibatch)
        for microbatch, piece in enumerate(plan.updates.pieces(self._number, minibatch)):
            stream = (plan.job.train.seed, self._number, minibatch, microbatch)
            context = PassContext(stream, microbatch=microbatch)
            given = Activations(tuple(array[piece] for array in inputs))
            outputs, tape = self._model.forward(weights, given, context)
            loss = plan.model.loss(outputs, targets[piece], divisor, scale)
            sums.counts[microbatch] = loss.counted
            with sums.adding(plan.layout.blocks) as room:
                self._model.backward(tape, loss.grads, lambda fill: fill(room), context)
        return sums
