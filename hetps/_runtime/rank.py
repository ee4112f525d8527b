"""Puts one rank's role together, and plays it."""

from hetps._data.samples import Dataset
from hetps._devices import Device
from hetps._layout import Block
from hetps._runtime.blueprint import Blueprint
from hetps._runtime.chief import Chief, Desk, Outcome
from hetps._runtime.journal import Journal
from hetps._runtime.passes import Passes
from hetps._runtime.stage_loop import StageLoop
from hetps._server.links import AllReduceLink, Link, ServerLink
from hetps._server.replica import Replica
from hetps._server.service import EVALUATOR, Service
from hetps._server.shard import Shard, shards_of
from hetps._staleness import FOREVER
from hetps._transport.base import Transport
from hetps._transport.channel import share
from hetps._transport.loop import Signal


def needs_data(blueprint: Blueprint, rank: int) -> bool:
    if rank in blueprint.servers:
        return False
    return blueprint.stages[rank].first or blueprint.stages[rank].last


async def play(
    transport: Transport,
    device: Device,
    blueprint: Blueprint,
    dataset: Dataset | None,
    desk: Desk | None,
) -> Outcome | None:
    """Trains. Rank 0 has the `desk`, and returns the outcome."""
    journal, data = Journal(transport, EVALUATOR), blueprint.job.data
    publish_every = blueprint.eval_every if data.name or data.test else FOREVER
    service = Service(transport, blueprint.rule, blueprint.owners, journal, publish_every, device)
    parts: list[Shard] | list[StageLoop] = (
        _shards(blueprint, service)
        if transport.rank in blueprint.servers
        else [_stage(blueprint, service, journal, dataset)]
    )
    await share(transport, None, None)
    journal.start_clock()
    chief = None
    if desk and dataset:
        chief = transport.loop.spawn(Chief(blueprint, service, journal, dataset.test, desk).run())
    await transport.loop.gather(part.run() for part in parts)
    journal.send(last=True)
    return await chief if chief else None


def _shards(blueprint: Blueprint, service: Service) -> list[Shard]:
    make_step = (lambda: blueprint.optimizer().step) if blueprint.rule.combined else lambda: None
    return shards_of(
        service, blueprint.blocks, blueprint.segments, blueprint.starting_weights, make_step
    )


def _stage(
    blueprint: Blueprint, service: Service, journal: Journal, dataset: Dataset | None
) -> StageLoop:
    role, changed = blueprint.stages[service.transport.rank], Signal()

    def link(block: Block) -> Link:
        if blueprint.servers:
            return ServerLink(service, block, changed, blueprint.segments[block.index])
        values = service.device.put(blueprint.starting_weights(block))
        return AllReduceLink(service, block, changed, values, blueprint.optimizer().step)

    eager = blueprint.job.sync.pull == "eager"
    replicas = [
        Replica(service, block, role.worker, link(block), eager, blueprint.minibatches)
        for block in role.blocks
    ]
    samples = dataset.train if dataset else None
    passes = Passes(blueprint, role, replicas, samples, service, journal)
    return StageLoop(service.transport, blueprint, role, passes, replicas, journal, changed)
