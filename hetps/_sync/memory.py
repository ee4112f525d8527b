"""Where a rank keeps its versions and sums, when the training loop is the user's own."""

from collections.abc import Collection
from typing import NamedTuple

from hetps._comm.transport.channel import share
from hetps._comm.transport.gpu import GpuTransport
from hetps._comm.transport.loans import SharedHost
from hetps._comm.transport.mpi import MpiTransport
from hetps._comm.transport.routes import Routes, survey
from hetps._core.devices import HOST, Device, Gpu


class Memory(NamedTuple):
    """A device with a pool of its own, and the transport for buffers there."""

    device: Device
    carrier: MpiTransport | GpuTransport
    routes: Routes


def choose_memory(
    transport: MpiTransport, device: Device, workers: Collection[int], servers: Collection[int]
) -> Memory:
    """Call it on every rank. `device` is where this rank's weights are."""
    have_gpus = transport.loop.run(share(transport, device is not HOST, bool))
    with device.current():
        routes = survey(transport, device) if any(have_gpus) else Routes([], [])
        if isinstance(device, Gpu):
            return Memory(device, GpuTransport(transport, device, routes), routes)
    is_near = transport.rank in workers and not transport.neighbors.isdisjoint(servers)
    lends = is_near and not any(have_gpus[rank] for rank in servers)
    return Memory(SharedHost() if lends else Device(), transport, routes)
