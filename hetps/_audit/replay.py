"""Recomputes a run in one process, from nothing but its job, its data and its record.

There is no pipeline, server or rule here: each minibatch runs through the whole model on the sum
of the updates that the record names. Sums are taken in the run's order. Training magnifies any
difference in rounding, so only the very same arithmetic can vouch for a long run.
"""

from collections import deque

from hetps._audit.history import History
from hetps._audit.holders import Holder, Pushed, Start, holders
from hetps._data.feed import Feed
from hetps._devices import HOST, Array
from hetps._layout import Block, named
from hetps._nn.gradients import GradientAccumulator
from hetps._nn.model import Context, Values
from hetps._nn.tiled import Tiled
from hetps._record import Use
from hetps._runtime.blueprint import Blueprint
from hetps._runtime.holdings import OPTIMIZER, PAST, Counters, Holdings, Legacy
from hetps._server.messages import GradientInfo
from hetps._server.norms import norm, square

_SNAPSHOT, _SUM = f"{PAST}snapshot ", f"{PAST}sum "


class ImpossibleOrder(Exception):
    """Minibatches saw each other's updates, so none can have been first."""


def replay(blueprint: Blueprint, feed: Feed, history: History, legacy: Legacy | None) -> Legacy:
    """What a leg makes of what the one before left. No checkpoint is read, so this proves them too.

    The history must have passed its checks.
    """
    workers = [_Worker(blueprint, feed, history, n, legacy) for n in range(len(history.totals))]
    starts = [workers[0].start(block) for block in blueprint.blocks]
    weights = holders(blueprint, history, starts)
    while busy := [worker for worker in workers if worker.uses]:
        if not sum(worker.try_next(weights) for worker in busy):
            use = busy[0].uses[0]
            raise ImpossibleOrder(
                f"minibatch {use.minibatch} of worker {use.worker} saw updates that were "
                "made after its own"
            )
    for block in weights:
        block.reach(None)
    final = named(blueprint.blocks, (block.values for block in weights))
    left = [worker.holdings() for worker in workers]
    for index, block in enumerate(weights):
        left[0].add(index, _SNAPSHOT, {str(n): values for n, values in block.outlasting.items()})
    for each, start in zip(blueprint.blocks, starts, strict=True):
        for segment, hooks in zip(blueprint.segments[each.index], start.hooks, strict=True):
            (shard := Holdings()).add_hooks(each.index, hooks)
            for slot, values in shard.blocks[each.index].items():
                left[0].add_segment(each, segment.span, slot, values, HOST.empty)
    return Legacy(
        blueprint.model.for_saving(blueprint.untiled(final) | workers[0].state),
        [holdings.by_name(blueprint) for holdings in left],
        [holdings.counters for holdings in left],
    )


class _Worker:
    def __init__(
        self, blueprint: Blueprint, feed: Feed, history: History, number: int, legacy: Legacy | None
    ) -> None:
        self._blueprint, self._feed, self._history = blueprint, feed, history
        self._number, self._rule, self._legacy = number, history.header.rule, legacy
        blocks, state = blueprint.blocks, blueprint.model.state
        self._inherited = had = (
            legacy.for_worker(blueprint, number, blocks, state) if legacy else Holdings()
        )
        self._model = blueprint.whole(number)
        if blueprint.mosaics:
            self._model = Tiled(self._model, blueprint.mosaics)
        self._scale = blueprint.loss_scale(number, had.counters.scaling)
        self.state = blueprint.starting_state(state) | {n: v.copy() for n, v in had.state.items()}
        self._optimizers = [had.optimizer(blueprint, block, HOST) for block in blocks]
        self._sums = [{int(p): v for p, v in had.take(block, _SUM).items()} for block in blocks]
        """Per block and minibatch: its update plus the earlier ones of its wave."""
        self.uses = deque(use for use in history.forward if use.worker == number)

    def start(self, block: Block) -> Start:
        blueprint, legacy, starts = self._blueprint, self._legacy, self._history.header.starts
        values = (
            legacy.weights_of(blueprint, block) if legacy else blueprint.starting_weights(block)
        )
        older = self._inherited.take(block, _SNAPSHOT).items()
        snapshots = {(int(n),) * len(starts): each for n, each in older} | {tuple(starts): values}
        spans = (segment.span for segment in blueprint.segments[block.index])
        shards = (legacy.for_shard(blueprint, block, span) if legacy else {} for span in spans)
        hooks = [Holdings({block.index: own}).hooks(blueprint, block, HOST) for own in shards]
        return Start(values, snapshots, self._optimizers[block.index], hooks)

    def holdings(self) -> Holdings:
        counters = Counters.of(self._optimizers, self._scale.state)
        holdings = Holdings(state=dict(self.state), counters=counters)
        for index, (optimizer, sums) in enumerate(zip(self._optimizers, self._sums, strict=True)):
            holdings.add(index, OPTIMIZER, optimizer.state)
            if self._rule.fixed:
                holdings.add(index, _SUM, {str(p): each for p, each in sums.items()})
        return holdings

    def try_next(self, weights: list[Holder]) -> bool:
        states = [self._history.snapshot_of(self.uses[block]) for block in range(len(weights))]
        if not all(block.reach(state) for block, state in zip(weights, states, strict=True)):
            return False
        uses, settings = [self.uses.popleft() for _ in weights], self._blueprint.job.optimizer
        versions = [
            self._version(block.take(state), use)
            for block, state, use in zip(weights, states, uses, strict=True)
        ]
        blueprint, minibatch = self._blueprint, uses[0].minibatch
        found = self._gradients(versions, minibatch)
        gradients = [*map(found.total, blueprint.blocks)]
        size = norm(map(square, gradients)) if blueprint.needs_norms else 0
        factor = blueprint.factor(self._number, minibatch, found.count, size, self._scale)
        for block, update in enumerate(gradients):
            optimizer, sums = self._optimizers[block], self._sums[block]
            info = blueprint.contribution(
                optimizer,
                update,
                GradientInfo(found.count, found.unused(blueprint.blocks[block])),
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
                pushed = Pushed(sums[minibatch], uses[block], stale, info)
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
        blueprint, rows = self._blueprint, self._blueprint.dealer.rows(self._number, minibatch)
        weights, sums = named(blueprint.blocks, versions) | self.state, GradientAccumulator(HOST)
        if not len(rows):
            return sums
        inputs, targets = self._feed.batch(rows, minibatch)
        divisor, scale = blueprint.divisor(self._number, minibatch), self._scale.of(minibatch)
        for microbatch, piece in enumerate(blueprint.pieces(self._number, minibatch)):
            stream = (blueprint.job.train.seed, self._number, minibatch, microbatch)
            context = Context(stream, microbatch=microbatch)
            given = Values(tuple(array[piece] for array in inputs))
            outputs, tape = self._model.forward(weights, given, context)
            loss = blueprint.model.loss(outputs, targets[piece], divisor, scale)
            sums.counts[microbatch] = loss.counted
            with sums.adding(blueprint.blocks) as room:
                self._model.backward(tape, loss.errors, lambda fill: fill(room), context)
        return sums
