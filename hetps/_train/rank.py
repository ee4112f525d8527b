"""Puts one rank's role together, and plays it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from hetps._comm.backends.handshake import Handshake
from hetps._comm.transport.base import Topic, Transport
from hetps._comm.transport.channel import Channel, meet
from hetps._comm.transport.loop import Signal
from hetps._core.devices import HOST, Device
from hetps._core.errors import listed, warn
from hetps._costmodel.workload import step_traffic
from hetps._data.dataset import Dataset
from hetps._data.loader import Loader
from hetps._model.layout import Block
from hetps._pipeline.loop import StageLoop
from hetps._sync.context import COORDINATOR, CombinedStep, SyncContext
from hetps._sync.hooks import POLICY
from hetps._sync.links import AllReduceLink, Link, ServerLink
from hetps._sync.modes.groups import GroupLink, generate_groups
from hetps._sync.norms import GradientNorms
from hetps._sync.replica import Replica
from hetps._sync.server import ShardHooks, shards_of
from hetps._sync.staleness import FOREVER
from hetps._train.checkpoint.state_dict import LocalStateDict
from hetps._train.checkpoint.store import Checkpoint
from hetps._train.checkpoint.train_state import TrainState
from hetps._train.commands import Command, Stop
from hetps._train.coordinator import Coordinator
from hetps._train.executor import StageExecutor
from hetps._train.memory_monitor import MemoryMonitor
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.rank_log import RankLog
from hetps._train.run_io import Outcome, RunIO


@dataclass
class RankStatus:
    """What a real rank knows of its process, and tells of itself."""

    monitor: MemoryMonitor | None = None
    interrupted: Callable[[], bool] = lambda: False
    activities: list[Callable[[], str | None]] = field(default_factory=list)
    """The first that has words says what the rank is doing. Another thread asks."""

    def activity(self) -> str:
        return next(filter(None, (each() for each in self.activities)), "starting or finishing")


def needs_data(plan: ExecutionPlan, rank: int) -> bool:
    return rank not in plan.servers and plan.stages[rank].first


async def run_rank(
    transport: Transport,
    device: Device,
    plan: ExecutionPlan,
    dataset: Dataset | None,
    run_io: RunIO | None,
    status: RankStatus,
    handshake: Handshake | None = None,
) -> Outcome | None:
    """Trains. Rank 0 has the `run_io`, and returns the outcome."""
    log = RankLog(transport, COORDINATOR, status.monitor, status.interrupted)
    tested = await meet(transport, bool(dataset and dataset.test), bool)
    sync = SyncContext(
        transport,
        plan.rule,
        plan.owners,
        log,
        plan.eval_every if tested else FOREVER,
        device,
        plan.delays,
        bool(plan.job.optimizer.custom),
        plan.attempt.start,
        handshake,
    )
    resumed = run_io.resumed if run_io else None
    train_state = TrainState(plan, sync, await _inherit(transport, plan, resumed))
    part = (
        _Server(plan, sync, log, train_state)
        if transport.rank in plan.servers
        else _stage(plan, sync, log, train_state, dataset)
    )
    clock = await meet(transport, resumed.manifest.clock if resumed else 0.0, float)
    plan.model.release()
    log.start_clock(clock)
    outcome, status.activities = None, [part.activity]
    if run_io and dataset:
        for warning in plan.warnings:
            warn(warning)
        coordinator = Coordinator(plan, sync, log, dataset, run_io)
        outcome, status.activities = (
            transport.loop.spawn(coordinator.run()),
            [coordinator.activity, part.activity],
        )
    tasks = [part.run()]
    if (grouping := plan.job.grouping) and transport.rank == COORDINATOR:
        tasks.append(generate_groups(sync, grouping))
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
        Channel(transport, COORDINATOR, Topic.CONTROL).send(None)
        return local_state
    full_state = checkpoint.full_state()
    for rank in range(1, transport.size):
        full_state.for_rank(plan, rank).send(transport, rank)
        await Channel(transport, rank, Topic.CONTROL).receive()
    return full_state.for_rank(plan, 0)


class _Server:
    def __init__(
        self, plan: ExecutionPlan, sync: SyncContext, log: RankLog, train_state: TrainState
    ) -> None:
        self._transport, self._log, self._train_state = sync.transport, log, train_state
        norms = _norms(plan, sync.transport)

        def extras(block: Block) -> ShardHooks:
            combined, hooks = plan.rule.combined, train_state.hooks(block)
            return ShardHooks(
                _stepper(plan, sync, train_state, block, norms) if combined else None,
                plan.corrector(hooks),
                hooks[POLICY].function if POLICY in hooks else None,
            )

        blocks, segments = plan.blocks, plan.segments
        self._shards = shards_of(sync, blocks, segments, train_state.weights, extras)

    def activity(self) -> str:
        late = {owner for shard in self._shards for owner in shard.laggards()}
        return "waiting for updates" + f" from rank {listed([*map(str, sorted(late))])}" * bool(
            late
        )

    async def run(self) -> None:
        await self._transport.loop.gather([self._obey(), *(each.run() for each in self._shards)])

    async def _obey(self) -> None:
        coordinator: Channel[Command] = Channel(
            self._transport, COORDINATOR, Topic.CONTROL, 0, Command
        )
        while not isinstance((await coordinator.receive())[0], Stop):
            self._train_state.send()
            self._log.send(position=0)


def _norms(plan: ExecutionPlan, transport: Transport) -> GradientNorms:
    """Among the ranks where a round's summed gradient lies, if it is to be clipped."""
    stepped = plan.stepped if plan.job.optimizer.clip_norm else []
    holders = [segment.rank for segments in stepped for segment in segments]
    return GradientNorms(transport, sorted(set(holders)), holders.count(transport.rank))


def _stepper(
    plan: ExecutionPlan,
    sync: SyncContext,
    train_state: TrainState,
    block: Block,
    norms: GradientNorms,
) -> CombinedStep:
    settings, step = plan.job.optimizer, plan.descent(train_state.optimizer(block), block)
    transport, traffic = sync.transport, step_traffic(settings)
    slowdown = 1 if plan.servers else plan.slowdown(plan.stages[transport.rank])
    return CombinedStep(transport, plan.rescale, step, traffic, norms, settings.clip_norm, slowdown)


def _stage(
    plan: ExecutionPlan,
    sync: SyncContext,
    log: RankLog,
    train_state: TrainState,
    dataset: Dataset | None,
) -> StageLoop:
    role, changed = plan.stages[sync.transport.rank], Signal()
    norms = _norms(plan, sync.transport)

    def link(block: Block) -> Link:
        if plan.servers:
            return ServerLink(sync, block, changed, plan.segments[block.index])
        if plan.job.grouping:
            return GroupLink(sync, block, changed, train_state.weights(block))
        stepper = _stepper(plan, sync, train_state, block, norms)
        return AllReduceLink(sync, block, changed, train_state.weights(block), stepper)

    eager, last = plan.job.sync.pull == "eager", plan.minibatches
    replicas = [
        train_state.adopt(Replica(sync, block, role.worker, link(block), eager, last))
        for block in role.blocks
    ]
    loader = None
    if dataset and role.first:
        rows = partial(plan.sampler.rows, role.worker)
        minibatches = plan.attempt.minibatches(role.worker)
        loader = Loader(dataset.train, rows, minibatches, dataset.train.loaders)
    passes = StageExecutor(plan, role, replicas, loader, sync, log, train_state)
    return StageLoop(sync.transport, plan, role, passes, replicas, log, changed)
