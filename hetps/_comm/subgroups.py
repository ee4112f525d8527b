"""Makes several process groups that are in use at the same time, as training's are."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from hetps._comm import tuning
from hetps._comm.backends.gpu.context import GpuContext
from hetps._comm.backends.gpu.stream import CollectiveStream
from hetps._comm.group import ProcessGroup
from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import meet
from hetps._comm.transport.gpu import GpuTransport
from hetps._comm.transport.mpi import MpiTransport
from hetps._comm.transport.routes import Routes
from hetps._comm.transport.subgroup import SubgroupTransport

Members = Mapping[Any, Sequence[int]]
"""The ranks of all groups, under any keys. They are in the same order on every rank."""
Groups = dict[Any, ProcessGroup]
"""The groups that this rank is in, under those keys."""


def plain_groups(transport: Transport, members: Members) -> Groups:
    """Groups that have only hetps's own algorithms. They take no communication to make."""
    return {
        key: ProcessGroup(SubgroupTransport(transport, ranks, 1 + number))
        for number, (key, ranks) in enumerate(members.items())
        if transport.rank in ranks
    }


@contextmanager
def connected_groups(
    world: MpiTransport, carrier: Transport, routes: Routes, members: Members
) -> Iterator[Groups]:
    """Groups with every backend that their ranks can use. Enter it on every rank of `world`.

    `carrier` is the transport that takes buffers on this rank's device.
    """
    groups, comms, spinning = plain_groups(carrier, members), [], set[int]()
    tuned = tuning.shared(world) if members else {}
    for key, ranks in members.items():
        gpus = sum(bool(routes.gpus[rank]) for rank in ranks)
        # Two groups that wait on one GPU can deadlock, unless all ranks use them in one order.
        may_spin = gpus == len(ranks) > 1 and spinning.isdisjoint(ranks)
        spinning.update(ranks if may_spin else ())
        if not (group := groups.get(key)) or group.size == 1:
            continue
        if gpus in (0, len(ranks)):
            comms.append(world.among(ranks))
            group.connect(comms[-1], tuned, concurrent=True)
        if gpus == len(ranks) and isinstance(carrier, GpuTransport):
            device = carrier.device
            stream = CollectiveStream(world, ranks, device)
            group.use_gpus(
                GpuContext(group.transport, device, routes.among(ranks), stream, may_spin)
            )
        else:
            world.loop.run(group.plans.measure())  # Now, while the links are idle.
    yield groups
    for group in groups.values():
        if group.gpus:
            group.gpus.close_ipc()
            world.loop.run(meet(group.transport, None, None))
        group.close()
    for comm in comms:
        comm.Free()
