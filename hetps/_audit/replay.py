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
from hetps._sync.messages import GradientInfo, Push
from hetps._sync.norms import norm, square
from hetps._sync.record import Use
from hetps._train.checkpoint import state_dict
from hetps._train.checkpoint.state_dict import Counters, FullStateDict, LocalStateDict
from hetps._train.plan.execution import ExecutionPlan


class ImpossibleOrder(Exception):
    """Minibatches saw each other's updates, so none can have been first."""


def replay(
    plan: ExecutionPlan, data: DataSplit, history: History, before: FullStateDict | None
) -> FullStateDict:
    """Recomputes one attempt from the state `before` it, and returns the state after it.

    No checkpoint is read, so a resumed run that replays shows that its checkpoints lost nothing.
    The history must have passed its checks.
    """
    workers = [_WorkerReplay(plan, data, history, n, before) for n in range(len(history.totals))]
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
    for block, start in zip(weights, starts, strict=True):
        index = start.block.index
        left[0].add_past(index, block.past)
        for segment, hooks in zip(plan.layout.segments[index], start.hooks, strict=True):
            for slot, values in state_dict.hook_slots(hooks).items():
                left[0].add_segment(start.block, segment.span, slot, values, HOST.empty)
    model = plan.model.for_saving(plan.layout.unsharded(final) | workers[0].state)
    by_name = [each.by_name(plan.layout) for each in left]
    return FullStateDict(model, by_name, [each.counters for each in left])


class _WorkerReplay:
    """Recomputes one worker's minibatches in order, each once the weights that it saw exist."""

    def __init__(
        self,
        plan: ExecutionPlan,
        data: DataSplit,
        history: History,
        number: int,
        before: FullStateDict | None,
    ) -> None:
        self._plan, self._data, self._history = plan, data, history
        self._number, self._rule, self._before = number, history.header.rule, before
        blocks, state = plan.layout.blocks, plan.model.state
        inherited = before.for_worker(plan, number, blocks, state) if before else LocalStateDict()
        self._model = plan.serial_model(number)
        if plan.layout.sharded_parameters:
            self._model = ShardedStage(self._model, plan.layout.sharded_parameters)
        self._scale = inherited.loss_scale(plan, number)
        self.state = plan.starting_state(state) | {n: v.copy() for n, v in inherited.state.items()}
        self._optimizers = [inherited.optimizer(plan.updates, block, HOST) for block in blocks]
        self._compressors = [inherited.compressor(plan, block, HOST) for block in blocks]
        self._past = [inherited.take_past(block).items() for block in blocks]
        self._sums = [{p: v for (kind, _, p), v in each if kind == "sum"} for each in self._past]
        """Per block and minibatch: its update plus the earlier ones of its wave."""
        self.uses = deque(use for use in history.forward if use.worker == number)

    def start(self, block: Block) -> BlockStart:
        """The block's global state, which is filed with worker 0's."""
        plan, before, starts = self._plan, self._before, self._history.header.starts
        values = before.weights_of(plan.layout, block) if before else plan.starting_weights(block)
        past = self._past[block.index]
        snapshots = {(n,) * len(starts): each for (kind, n, _), each in past if kind == "version"}
        snapshots[tuple(starts)] = values
        spans = (segment.span for segment in plan.layout.segments[block.index])
        shards = (before.for_shard(plan.layout, block, span) if before else {} for span in spans)
        hooks = [LocalStateDict({block.index: own}).hooks(plan, block, HOST) for own in shards]
        return BlockStart(block, values, snapshots, self._optimizers[block.index], hooks)

    def local_state(self) -> LocalStateDict:
        counters = Counters.of(self._optimizers, self._scale)
        local_state = LocalStateDict(state=dict(self.state), counters=counters)
        for index, (optimizer, sums) in enumerate(zip(self._optimizers, self._sums, strict=True)):
            local_state.add_optimizer(index, optimizer)
            if compressor := self._compressors[index]:
                local_state.add_compressor(index, compressor)
            if self._rule.fixed:
                past = {("sum", self._first(last), last): each for last, each in sums.items()}
                local_state.add_past(index, past)
        return local_state

    def try_next(self, weights: list[BlockReplay]) -> bool:
        """Runs the next minibatch. False if the global weights have not reached what it saw."""
        states = [self._history.snapshot_of(self.uses[block]) for block in range(len(weights))]
        if not all(block.reach(state) for block, state in zip(weights, states, strict=True)):
            return False
        uses = [self.uses.popleft() for _ in weights]
        versions = [self._version(weights[use.block], use) for use in uses]
        plan, minibatch = self._plan, uses[0].minibatch
        blocks, corrected = plan.layout.blocks, plan.updates.settings.custom
        found = self._gradients(versions, minibatch)
        gradients = [*map(found.total, blocks)]
        size = norm(map(square, gradients)) if plan.updates.needs_norms else 0
        factor = plan.updates.factor(self._number, minibatch, found.count, size, self._scale)
        for block, use, update, version in zip(blocks, uses, gradients, versions, strict=True):
            optimizer, sums = self._optimizers[block.index], self._sums[block.index]
            info = GradientInfo(found.count, found.unused(block))
            plan.updates.contribution(optimizer, update, info, version, use, factor)
            goes_on = (minibatch - 1) % self._rule.wave and minibatch - 1 in sums
            sums[minibatch] = sums[minibatch - 1] + update if goes_on else update
            if minibatch % self._rule.wave == 0 or not self.uses:
                header = Push(self._first(minibatch), minibatch, sees=use.sees, gradient=info)
                wave = sums[minibatch]
                if compressor := self._compressors[block.index]:
                    wave = compressor.decode(compressor.encode(wave))
                pushed = ReplayedPush(header, wave, version if corrected else None)
                weights[block.index].pushes[self._number].append(pushed)
        return True

    def _first(self, minibatch: int) -> int:
        """The first minibatch of the same wave."""
        return minibatch - (minibatch - 1) % self._rule.wave

    def _version(self, block: BlockReplay, use: Use) -> Array:
        values = block.take(self._history.snapshot_of(use))
        if compressor := self._compressors[use.block]:
            values = compressor.as_pulled(values)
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
        inputs, targets = self._data.batch(rows, minibatch)
        divisor, scale = plan.updates.divisor(self._number, minibatch), self._scale.of(minibatch)
        for microbatch, piece in enumerate(pieces := plan.updates.pieces(self._number, minibatch)):
            stream = (plan.job.train.seed, self._number, minibatch, microbatch)
            context = PassContext(stream, microbatch=microbatch, microbatches=len(pieces))
            given = Activations(tuple(array[piece] for array in inputs))
            outputs, saved = self._model.forward(weights, given, context)
            loss = plan.model.loss(outputs, targets[piece], divisor, scale)
            sums.counts[microbatch] = loss.counted
            with sums.adding(plan.layout.blocks) as emit:
                self._model.backward(saved, loss.grads, emit, context)
        return sums
