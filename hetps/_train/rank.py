"""Sets up one rank's role, as a stage or as a server, and runs it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from hetps._comm.subgroups import Groups
from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import Channel, meet
from hetps._comm.transport.loop import Signal
from hetps._core.devices import HOST, Device
from hetps._core.errors import listed, warn
from hetps._core.processes import release_freed_memory
from hetps._data.dataset import Dataset
from hetps._data.loader import Loader
from hetps._model.layout import Block
from hetps._pipeline.processor import Processor
from hetps._sync.context import COORDINATOR, SyncContext
from hetps._sync.hooks import CUSTOM, POLICY, Corrector
from hetps._sync.links import LocalBlock
from hetps._sync.modes.diloco import OUTER, OuterStep
from hetps._sync.norms import GradientNorms
from hetps._sync.replica import Replica
from hetps._sync.server import ServerShard, ShardHooks, shards_of
from hetps._sync.staleness import FOREVER
from hetps._sync.updates import CombinedStep
from hetps._train.checkpoint.state_dict import LocalStateDict
from hetps._train.checkpoint.store import Checkpoint
from hetps._train.checkpoint.train_state import TrainState
from hetps._train.commands import COMMANDS, Command, Stop
from hetps._train.context import TrainContext
from hetps._train.coordinator import Coordinator
from hetps._train.executor import StageExecutor
from hetps._train.memory_monitor import MemoryMonitor
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.rank_log import RankLog
from hetps._train.run_io import Outcome, RunIO
from hetps._train.stage import StageRank


@dataclass
class RankStatus:
    """Connects a rank's role with its process: memory, signals, and the failure detector."""

    monitor: MemoryMonitor | None = None
    interrupted: Callable[[], bool] = lambda: False
    activities: list[Callable[[], str | None]] = field(default_factory=list)
    """The first that returns text says what the rank is doing. They run on another thread."""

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
    """Runs this rank's part of the training. Rank 0 has the `run_io`, and returns the outcome."""
    transport, layout = processor.transport, plan.layout
    log = RankLog(transport, COORDINATOR, status.monitor, status.interrupted, device)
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
        plan.job.sync.compress,
        plan.updates.wave_share,
    )
    resumed = run_io.resumed if run_io else None
    train_state = TrainState(plan, sync, await _restore(transport, plan, resumed))
    context = TrainContext(plan, sync, log, train_state)
    serves = transport.rank in layout.servers
    role = _ServerRank(context) if serves else _stage_rank(context, groups, dataset)
    clock = await meet(transport, resumed.manifest.clock if resumed else 0.0, float)
    base = plan.base_weights() if run_io else {}
    plan.model.release()
    if plan.model.is_large:
        release_freed_memory()
    log.start_clock(clock)
    outcome, tasks, status.activities = None, [role.run()], [role.activity]
    if run_io and dataset:
        for warning in _warnings(plan):
            warn(warning)
        coordinator = Coordinator(context, dataset, run_io, base)
        outcome = transport.loop.spawn(coordinator.run())
        status.activities = [coordinator.activity, role.activity]
        tasks.append(plan.strategy.mode.coordinate(sync, plan.job.sync))
    await transport.loop.gather(tasks)
    log.send(last=True)
    status.activities = []
    return await outcome if outcome else None


async def _restore(
    transport: Transport, plan: ExecutionPlan, checkpoint: Checkpoint | None
) -> LocalStateDict:
    """This rank's saved state. Only rank 0 reads the checkpoint, and sends one rank's at a time."""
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


def _warnings(plan: ExecutionPlan) -> Iterator[str]:
    """Where the run may differ from a plain loop, or from one that was never resumed."""
    if plan.model.mixing and plan.updates.cuts_batches:
        part = "micro-batch" if plan.strategy.pipeline.microbatches > 1 else "worker's minibatch"
        yield (
            f"{plan.model.mixing[0]} mixes the samples of a batch, and here it sees one {part} at "
            "a time, so the result differs from that of one process on whole batches"
        )
    for key, hook in plan.hooks().items():
        if not hook.saves_state and (plan.job.checkpoint.periodic or plan.attempt.after):
            yield (
                f"the function of {key} has no state_dict() and load_state_dict(), so any state "
                "that it keeps is in no checkpoint, and starts afresh on a resume"
            )
    yield from plan.model.warnings


class _ServerRank:
    """The role of a parameter server: it runs its shards, and sends their state for checkpoints."""

    def __init__(self, context: TrainContext) -> None:
        plan, sync, self._log, train_state = context
        self._transport, self._train_state = sync.transport, train_state
        norms = _norms(plan, sync.transport)

        def shard_hooks(block: Block) -> ShardHooks:
            combined, hooks = plan.rule.combined, train_state.hooks(block)
            outer = OuterStep(sync.processor, hooks[OUTER]) if OUTER in hooks else None
            return ShardHooks(
                _combined_step(context, norms, block) if combined else outer,
                Corrector(hooks[CUSTOM], plan.updates) if CUSTOM in hooks else None,
                hooks[POLICY].function if POLICY in hooks else None,
            )

        blocks, segments = plan.layout.blocks, plan.layout.segments
        self._shards = shards_of(sync, blocks, segments, train_state.weights, shard_hooks)

    def activity(self) -> str:
        late = [*map(str, sorted({rank for shard in self._shards for rank in shard.laggards()}))]
        return "waiting for updates" + f" from rank {listed(late)}" * bool(late)

    async def run(self) -> None:
        await self._transport.loop.gather([self._listen(), *map(ServerShard.run, self._shards)])

    async def _listen(self) -> None:
        coordinator: Channel[Command] = Channel(self._transport, COORDINATOR, COMMANDS, 0, Command)
        while not isinstance((await coordinator.receive())[0], Stop):
            self._train_state.send()
            self._log.send(position=0)


def _norms(plan: ExecutionPlan, transport: Transport) -> GradientNorms:
    """Computes the norm of a round's summed gradient among its holders, if it is to be clipped."""
    stepped = plan.layout.stepped if plan.job.optimizer.clip_norm else []
    holders = [segment.rank for segments in stepped for segment in segments]
    return GradientNorms(transport, sorted(set(holders)), holders.count(transport.rank))


def _combined_step(context: TrainContext, norms: GradientNorms, block: Block) -> CombinedStep:
    plan, sync, _, state = context
    layout, optimizer = plan.layout, state.optimizer(block)
    slowdown = 1 if layout.servers else layout.stages[sync.transport.rank].slowdown
    return CombinedStep(sync.processor, plan.updates, optimizer, layout.lag(block), norms, slowdown)


def _stage_rank(context: TrainContext, groups: Groups, dataset: Dataset | None) -> StageRank:
    plan, sync, _, train_state = context
    role, changed = plan.layout.stages[sync.transport.rank], Signal()
    make_step = partial(_combined_step, context, _norms(plan, sync.transport))

    def local(block: Block) -> LocalBlock:
        layout, index = plan.layout, block.index
        homes = (layout.segments[index], layout.stepped[index], groups.get(layout.group_key(block)))
        makers = (partial(train_state.weights, block), partial(make_step, block))
        return LocalBlock(block, changed, *homes, *makers, train_state.compressor(block))

    links = plan.strategy.mode.links(sync, [*map(local, role.blocks)])
    eager, loader = plan.job.sync.pull == "eager", None
    replicas = [
        train_state.adopt(Replica(sync, block, role.worker, link, eager, plan.attempt.last))
        for block, link in zip(role.blocks, links, strict=True)
    ]
    if dataset and role.first:
        rows = partial(plan.attempt.sampler.rows, role.worker)
        minibatches = plan.attempt.minibatches(role.worker)
        loader = Loader(dataset.train, rows, minibatches, dataset.train.loaders)
    executor = StageExecutor(context, replicas, loader, groups.get(role.members))
    return StageRank(context, executor, changed)
