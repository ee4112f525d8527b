"""Puts one rank's role together, and plays it."""

from functools import partial

from hetps._cluster.demand import step_traffic
from hetps._data.feed import Dataset
from hetps._data.loader import Loader
from hetps._devices import Device
from hetps._layout import Block
from hetps._runtime.blueprint import Blueprint
from hetps._runtime.chief import Chief, Desk, Outcome
from hetps._runtime.gauge import Gauge
from hetps._runtime.journal import Journal
from hetps._runtime.passes import Passes
from hetps._runtime.stage_loop import StageLoop
from hetps._server import hooks
from hetps._server.groups import GroupLink, make_matches
from hetps._server.links import AllReduceLink, Link, ServerLink
from hetps._server.norms import Norms
from hetps._server.replica import Replica
from hetps._server.service import EVALUATOR, Service, Stepper
from hetps._server.shard import Extras, Shard, shards_of
from hetps._staleness import FOREVER
from hetps._transport.base import Transport
from hetps._transport.channel import meet
from hetps._transport.loop import Signal


def needs_data(blueprint: Blueprint, rank: int) -> bool:
    return rank not in blueprint.servers and blueprint.stages[rank].first


async def play(
    transport: Transport,
    device: Device,
    blueprint: Blueprint,
    dataset: Dataset | None,
    desk: Desk | None,
    gauge: Gauge | None = None,
) -> Outcome | None:
    """Trains. Rank 0 has the `desk`, and returns the outcome."""
    journal = Journal(transport, EVALUATOR, gauge)
    tested = await meet(transport, bool(dataset and dataset.test), bool)
    publish_every = blueprint.eval_every if tested else FOREVER
    service = Service(
        transport,
        blueprint.rule,
        blueprint.owners,
        journal,
        publish_every,
        device,
        blueprint.delays,
        bool(blueprint.job.optimizer.custom),
    )
    parts: list[Shard] | list[StageLoop] = (
        _shards(blueprint, service)
        if transport.rank in blueprint.servers
        else [_stage(blueprint, service, journal, dataset)]
    )
    await meet(transport, None, None)
    blueprint.model.release()
    journal.start_clock()
    chief = None
    if desk and dataset:
        chief = transport.loop.spawn(Chief(blueprint, service, journal, dataset.test, desk).run())
    tasks = [part.run() for part in parts]
    if (grouping := blueprint.job.grouping) and transport.rank == EVALUATOR:
        tasks.append(make_matches(service, grouping))
    await transport.loop.gather(tasks)
    journal.send(last=True)
    return await chief if chief else None


def _shards(blueprint: Blueprint, service: Service) -> list[Shard]:
    job, rank = blueprint.job, service.transport.rank
    holders = [segment.rank for segments in blueprint.segments for segment in segments]
    norms = Norms(service.transport, sorted(set(holders)), holders.count(rank))

    def extras() -> Extras:
        return Extras(
            _stepper(blueprint, service, norms) if blueprint.rule.combined else None,
            blueprint.corrector(),
            hooks.make(job.sync.policy, "sync.policy") if job.sync.policy else None,
        )

    return shards_of(
        service, blueprint.blocks, blueprint.segments, blueprint.starting_weights, extras
    )


def _stepper(blueprint: Blueprint, service: Service, norms: Norms) -> Stepper:
    """`norms` joins the ranks where the round's summed gradient lies."""
    settings, step = blueprint.job.optimizer, blueprint.optimizer().step
    return Stepper(service.transport, step, step_traffic(settings), norms, settings.clip_norm)


def _stage(
    blueprint: Blueprint, service: Service, journal: Journal, dataset: Dataset | None
) -> StageLoop:
    role, changed = blueprint.stages[service.transport.rank], Signal()
    holders = sorted({owners[role.worker] for owners in blueprint.owners})
    norms = Norms(service.transport, holders, len(role.blocks))

    def link(block: Block) -> Link:
        if blueprint.servers:
            return ServerLink(service, block, changed, blueprint.segments[block.index])
        values = service.device.put(blueprint.starting_weights(block))
        if blueprint.job.grouping:
            return GroupLink(service, block, changed, values)
        return AllReduceLink(service, block, changed, values, _stepper(blueprint, service, norms))

    eager = blueprint.job.sync.pull == "eager"
    replicas = [
        Replica(service, block, role.worker, link(block), eager, blueprint.minibatches)
        for block in role.blocks
    ]
    loader = None
    if dataset and role.first:
        rows = partial(blueprint.dealer.rows, role.worker)
        loader = Loader(dataset.train, rows, blueprint.minibatches, dataset.train.loaders)
    passes = Passes(blueprint, role, replicas, loader, service, journal)
    return StageLoop(service.transport, blueprint, role, passes, replicas, journal, changed)
