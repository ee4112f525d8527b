"""Puts one rank's role together, and plays it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from hetps._cluster.demand import step_traffic
from hetps._collectives.medium import Medium
from hetps._data.feed import Dataset
from hetps._data.loader import Loader
from hetps._devices import HOST, Device
from hetps._errors import listed, warn
from hetps._layout import Block
from hetps._runtime.belongings import Belongings
from hetps._runtime.blueprint import Blueprint
from hetps._runtime.checkpoints import Checkpoint
from hetps._runtime.chief import Chief
from hetps._runtime.control import Command, Stop
from hetps._runtime.desk import Desk, Outcome
from hetps._runtime.gauge import Gauge
from hetps._runtime.holdings import Holdings
from hetps._runtime.journal import Journal
from hetps._runtime.passes import Passes
from hetps._runtime.stage_loop import StageLoop
from hetps._server.groups import GroupLink, make_matches
from hetps._server.hooks import POLICY
from hetps._server.links import AllReduceLink, Link, ServerLink
from hetps._server.norms import Norms
from hetps._server.replica import Replica
from hetps._server.service import EVALUATOR, Service, Stepper
from hetps._server.shard import Extras, shards_of
from hetps._staleness import FOREVER
from hetps._transport.base import Topic, Transport
from hetps._transport.channel import Channel, meet
from hetps._transport.loop import Signal


@dataclass
class Senses:
    """What a real rank knows of its process, and tells of itself."""

    gauge: Gauge | None = None
    interrupted: Callable[[], bool] = lambda: False
    activities: list[Callable[[], str | None]] = field(default_factory=list)
    """The first that has words says what the rank is doing. Another thread asks."""

    def activity(self) -> str:
        return next(filter(None, (each() for each in self.activities)), "starting or finishing")


def needs_data(blueprint: Blueprint, rank: int) -> bool:
    return rank not in blueprint.servers and blueprint.stages[rank].first


async def play(
    transport: Transport,
    device: Device,
    blueprint: Blueprint,
    dataset: Dataset | None,
    desk: Desk | None,
    senses: Senses,
    medium: Medium | None = None,
) -> Outcome | None:
    """Trains. Rank 0 has the `desk`, and returns the outcome."""
    journal = Journal(transport, EVALUATOR, senses.gauge, senses.interrupted)
    tested = await meet(transport, bool(dataset and dataset.test), bool)
    service = Service(
        transport,
        blueprint.rule,
        blueprint.owners,
        journal,
        blueprint.eval_every if tested else FOREVER,
        device,
        blueprint.delays,
        bool(blueprint.job.optimizer.custom),
        blueprint.leg.start,
        medium,
    )
    resumed = desk.resumed if desk else None
    belongings = Belongings(blueprint, service, await _inherit(transport, blueprint, resumed))
    part = (
        _Server(blueprint, service, journal, belongings)
        if transport.rank in blueprint.servers
        else _stage(blueprint, service, journal, belongings, dataset)
    )
    clock = await meet(transport, resumed.manifest.clock if resumed else 0.0, float)
    blueprint.model.release()
    journal.start_clock(clock)
    outcome, senses.activities = None, [part.activity]
    if desk and dataset:
        for warning in blueprint.warnings:
            warn(warning)
        chief = Chief(blueprint, service, journal, dataset, desk)
        outcome, senses.activities = (
            transport.loop.spawn(chief.run()),
            [chief.activity, part.activity],
        )
    tasks = [part.run()]
    if (grouping := blueprint.job.grouping) and transport.rank == EVALUATOR:
        tasks.append(make_matches(service, grouping))
    await transport.loop.gather(tasks)
    journal.send(last=True)
    senses.activities = []
    return await outcome if outcome else None


async def _inherit(
    transport: Transport, blueprint: Blueprint, checkpoint: Checkpoint | None
) -> Holdings:
    """Only rank 0 can read the checkpoint. It hands it out, one rank at a time."""
    if not blueprint.leg.after:
        return Holdings()
    if not checkpoint:
        holdings = await Holdings.receive(transport, EVALUATOR, HOST.empty)
        Channel(transport, EVALUATOR, Topic.CONTROL).send(None)
        return holdings
    legacy = checkpoint.legacy()
    for rank in range(1, transport.size):
        legacy.for_rank(blueprint, rank).send(transport, rank)
        await Channel(transport, rank, Topic.CONTROL).receive()
    return legacy.for_rank(blueprint, 0)


class _Server:
    def __init__(
        self, blueprint: Blueprint, service: Service, journal: Journal, belongings: Belongings
    ) -> None:
        self._transport, self._journal, self._belongings = service.transport, journal, belongings
        norms = _norms(blueprint, service.transport)

        def extras(block: Block) -> Extras:
            combined, hooks = blueprint.rule.combined, belongings.hooks(block)
            return Extras(
                _stepper(blueprint, service, belongings, block, norms) if combined else None,
                blueprint.corrector(hooks),
                hooks[POLICY].function if POLICY in hooks else None,
            )

        blocks, segments = blueprint.blocks, blueprint.segments
        self._shards = shards_of(service, blocks, segments, belongings.weights, extras)

    def activity(self) -> str:
        late = {owner for shard in self._shards for owner in shard.laggards()}
        return "waiting for updates" + f" from rank {listed([*map(str, sorted(late))])}" * bool(
            late
        )

    async def run(self) -> None:
        await self._transport.loop.gather([self._obey(), *(each.run() for each in self._shards)])

    async def _obey(self) -> None:
        chief: Channel[Command] = Channel(self._transport, EVALUATOR, Topic.CONTROL, 0, Command)
        while not isinstance((await chief.receive())[0], Stop):
            self._belongings.send()
            self._journal.send(position=0)


def _norms(blueprint: Blueprint, transport: Transport) -> Norms:
    """Among the ranks where a round's summed gradient lies, if it is to be clipped."""
    stepped = blueprint.stepped if blueprint.job.optimizer.clip_norm else []
    holders = [segment.rank for segments in stepped for segment in segments]
    return Norms(transport, sorted(set(holders)), holders.count(transport.rank))


def _stepper(
    blueprint: Blueprint, service: Service, belongings: Belongings, block: Block, norms: Norms
) -> Stepper:
    settings, step = blueprint.job.optimizer, blueprint.descent(belongings.optimizer(block), block)
    transport, traffic = service.transport, step_traffic(settings)
    slowdown = 1 if blueprint.servers else blueprint.slowdown(blueprint.stages[transport.rank])
    return Stepper(transport, blueprint.rescale, step, traffic, norms, settings.clip_norm, slowdown)


def _stage(
    blueprint: Blueprint,
    service: Service,
    journal: Journal,
    belongings: Belongings,
    dataset: Dataset | None,
) -> StageLoop:
    role, changed = blueprint.stages[service.transport.rank], Signal()
    norms = _norms(blueprint, service.transport)

    def link(block: Block) -> Link:
        if blueprint.servers:
            return ServerLink(service, block, changed, blueprint.segments[block.index])
        if blueprint.job.grouping:
            return GroupLink(service, block, changed, belongings.weights(block))
        stepper = _stepper(blueprint, service, belongings, block, norms)
        return AllReduceLink(service, block, changed, belongings.weights(block), stepper)

    eager, last = blueprint.job.sync.pull == "eager", blueprint.minibatches
    replicas = [
        belongings.adopt(Replica(service, block, role.worker, link(block), eager, last))
        for block in role.blocks
    ]
    loader = None
    if dataset and role.first:
        rows = partial(blueprint.dealer.rows, role.worker)
        minibatches = blueprint.leg.minibatches(role.worker)
        loader = Loader(dataset.train, rows, minibatches, dataset.train.loaders)
    passes = Passes(blueprint, role, replicas, loader, service, journal, belongings)
    return StageLoop(service.transport, blueprint, role, passes, replicas, journal, changed)
