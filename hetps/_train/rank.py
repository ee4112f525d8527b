"""Puts one rank's role together, and plays it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from hetps._comm.subgroups import Groups
from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import Channel, meet
from hetps._comm.transport.loop import Signal
from hetps._core.devices import HOST, Device
from hetps._core.errors import listed, warn
from hetps._data.dataset import Dataset
from hetps._data.loader import Loader
from hetps._model.layout import Block
from hetps._pipeline.processor import Processor
from hetps._sync.context import COORDINATOR, SyncContext
from hetps._sync.hooks import CUSTOM, POLICY, Corrector
from hetps._sync.modes.base import LocalBlock
from hetps._sync.norms import GradientNorms
from hetps._sync.replica import Replica
from hetps._sync.server import ShardHooks, shards_of
from hetps._sync.staleness import FOREVER
from hetps._sync.step import CombinedStep
from hetps._train.checkpoint.state_dict import LocalStateDict
from hetps._train.checkpoint.store import Checkpoint
from hetps._train.checkpoint.train_state import TrainState
from hetps._train.commands import COMMANDS, Command, Stop
from hetps._train.coordinator import Coordinator
from hetps._train.executor import StageExecutor
from hetps._train.memory_monitor import MemoryMonitor
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.rank_log import RankLog
from hetps._train.run_io import Outcome, RunIO
from hetps._train.stage import StageRank
from hetps._train.verify import warnings


@dataclass
class RankStatus:
    """What a real rank knows of its process, and tells of itself."""

    monitor: MemoryMonitor | None = None
    interrupted: Callable[[], bool] = lambda: False
    activities: list[Callable[[], str | None]] = field(default_factory=list)
    """The first that has words says what the rank is doing. Another thread asks."""

    def activity(self) -> str:
        return next(filter(None, (each() for each in self.activities)), "starting or finishing")


async def run_rank(
    processor: Processor,
    device: Device,
    groups: Groups,
    plan: ExecutionPlan,
    dataset: Dataset | None,
    run_io: RunIO | None,
    status: RankStatus,
) -> Outcome | None:
    """Trains. Rank 0 has the `run_io`, and returns the outcome."""
    transport, layout = processor.transport, plan.layout
    log = RankLog(transport, COORDINATOR, status.monitor, status.interrupted)
    tested = await meet(transport, bool(dataset and dataset.test), bool)
    sync = SyncContext(
        processor,
        plan.rule,
        layout.owners,
        log,
        plan.job.train.eval_every if tested else FOREVER,
        device,
        layout.delays,
        bool(plan.job.optimizer.custom),
        plan.attempt.start,
    )
    resumed = run_io.resumed if run_io else None
    train_state = TrainState(plan, sync, await _inherit(transport, plan, resumed))
    role = (
        _ServerRank(plan, sync, log, train_state)
        if transport.rank in layout.servers
        else _stage_rank(plan, sync, log, train_state, groups, dataset)
    )
    clock = await meet(transport, resumed.manifest.clock if resumed else 0.0, float)
    plan.model.release()
    log.start_clock(clock)
    outcome, tasks, status.activities = None, [role.run()], [role.activity]
    if run_io and dataset:
        for warning in warnings(plan):
            warn(warning)
        coordinator = Coordinator(plan, sync, log, dataset, run_io)
        outcome = transport.loop.spawn(coordinator.run())
        status.activities = [coordinator.activity, role.activity]
        tasks.append(plan.strategy.mode.coordinate(sync, plan.job))
    await transport.loop.gather(tasks)
    log.send(last=True)
    status.activities = []
    return await outcome if outcome else None


async def _inherit(
    transport: Transport, plan: ExecutionPlan, checkpoint: Checkpoint | None
) -> LocalStateDict:
    """Only rank 0 can read the checkpoint. It hands it out, one rank at a time."""
    if not plan.attempt.after:
        return LocalStateDict()
    if not checkpoint:
        local_state = await LocalStateDict.receive(transport, COORDINATOR, HOST.empty)
        Channel(transport, COORDINATOR, COMMANDS).send(None)
        return local_state
    full_state = checkpoint.full_state()
    for rank in range(1, transport.size):
        full_state.for_rank(plan, rank).send(transport, rank)
        await Channel(transport, rank, COMMANDS).receive()
    return full_state.for_rank(plan, 0)


class _ServerRank:
    def __init__(
        self, plan: ExecutionPlan, sync: SyncContext, log: RankLog, train_state: TrainState
    ) -> None:
        self._transport, self._log, self._train_state = sync.transport, log, train_state
        norms = _norms(plan, sync.transport)

        def extras(block: Block) -> ShardHooks:
            combined, hooks = plan.rule.combined, train_state.hooks(block)
            return ShardHooks(
                _combined_step(plan, sync, train_state, norms, block) if combined else None,
                Corrector(hooks[CUSTOM], plan.updates) if CUSTOM in hooks else None,
                hooks[POLICY].function if POLICY in hooks else None,
            )

        blocks, segments = plan.layout.blocks, plan.layout.segments
        self._shards = shards_of(sync, blocks, segments, train_state.weights, extras)

    def activity(self) -> str:
        late = {owner for shard in self._shards for owner in shard.laggards()}
        return "waiting for updates" + f" from rank {listed([*map(str, sorted(late))])}" * bool(
            late
        )

    async def run(self) -> None:
        await self._transport.loop.gather([self._obey(), *(each.run() for each in self._shards)])

    async def _obey(self) -> None:
        coordinator: Channel[Command] = Channel(self._transport, COORDINATOR, COMMANDS, 0, Command)
        while not isinstance((await coordinator.receive())[0], Stop):
            self._train_state.send()
            self._log.send(position=0)


def _norms(plan: ExecutionPlan, transport: Transport) -> GradientNorms:
    """Among the ranks where a round's summed gradient lies, if it is to be clipped."""
    stepped = plan.layout.stepped if plan.job.optimizer.clip_norm else []
    holders = [segment.rank for segments in stepped for segment in segments]
    return GradientNorms(transport, sorted(set(holders)), holders.count(transport.rank))


def _combined_step(
    plan: ExecutionPlan, sync: SyncContext, state: TrainState, norms: GradientNorms, block: Block
) -> CombinedStep:
    layout, optimizer = plan.layout, state.optimizer(block)
    slowdown = 1 if layout.servers else layout.stages[sync.transport.rank].slowdown
    return CombinedStep(sync.processor, plan.updates, optimizer, layout.lag(block), norms, slowdown)


def _stage_rank(
    plan: ExecutionPlan,
    sync: SyncContext,
    log: RankLog,
    train_state: TrainState,
    groups: Groups,
    dataset: Dataset | None,
) -> StageRank:
    role, changed = plan.layout.stages[sync.transport.rank], Signal()
    make_step = partial(_combined_step, plan, sync, train_state, _norms(plan, sync.transport))

    def replica(block: Block) -> Replica:
        homes = (plan.layout.segments[block.index], groups.get(block.index))
        makers = (partial(train_state.weights, block), partial(make_step, block))
        link = plan.strategy.mode.link(sync, LocalBlock(block, changed, *homes, *makers))
        eager = plan.job.sync.pull == "eager"
        return train_state.adopt(Replica(sync, block, role.worker, link, eager, plan.attempt.last))

    replicas, loader = [*map(replica, role.blocks)], None
    if dataset and role.first:
        rows = partial(plan.attempt.sampler.rows, role.worker)
        minibatches = plan.attempt.minibatches(role.worker)
        loader = Loader(dataset.train, rows, minibatches, dataset.train.loaders)
    group = groups.get(role.members)
    executor = StageExecutor(plan, role, replicas, loader, sync, log, train_state, group)
    return StageRank(plan, sync, executor, log, changed)
