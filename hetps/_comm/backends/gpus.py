"""What a process group needs for GPU buffers."""

from hetps._comm.backends import nvlink
from hetps._comm.backends.nccl import NcclBackend
from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import share
from hetps._comm.transport.routes import Routes
from hetps._core.devices import Gpu
from hetps._core.errors import HetpsError, PeerTimeoutError
from hetps._core.log import logger

_announced: set[str] = set()


class GpuContext:
    """This rank's GPU, the paths to the others' GPUs, the best ring through them, and NCCL.

    Construct it on every rank, with `device` current. `transport` moves GPU buffers.
    """

    def __init__(
        self, transport: Transport, device: Gpu, routes: Routes, concurrent: bool, use_nccl: bool
    ) -> None:
        self.transport, self.device, self.routes = transport, device, routes
        self._fall_backs, self.order = routes.fall_backs(), self._ring_order()
        self.nccl: NcclBackend | None = None
        self.why_no_nccl = "NCCL serves another group of these ranks"
        try:
            if use_nccl:
                self.nccl, self.why_no_nccl = NcclBackend(transport, device, routes, concurrent), ""
        except PeerTimeoutError:
            raise
        except HetpsError as error:
            self.why_no_nccl = str(error)

    def close_ipc(self) -> None:
        """Lets go of the other ranks' memory. CUDA forbids them to free it before that."""
        mailboxes = self.routes.mailboxes
        for rank in mailboxes.keys() - {self.transport.rank}:
            del mailboxes[rank]

    def announce_fall_backs(self, from_nccl: bool) -> None:
        """Says once why a plan is about to run slower than the user might expect."""
        notes = list(self._fall_backs)
        if from_nccl and self.why_no_nccl and self.transport.size > 1:
            notes.append(f"using hetps's own algorithms, since {self.why_no_nccl}")
        for note in notes if self.transport.rank == 0 else ():
            if note not in _announced:
                _announced.add(note)
                logger.info(note)

    def _ring_order(self) -> tuple[int, ...]:
        hosts, gpus = self.transport.hosts, self.routes.gpus
        groups = {host: [n for n, h in enumerate(hosts) if h == host] for host in hosts}
        near = groups[hosts[self.transport.rank]]
        found = nvlink.linked_to(self.device.bus, [gpu.bus for n in near if (gpu := gpus[n])])
        mine = {rank for rank, linked in zip(near, found, strict=True) if linked}
        links = self.transport.loop.run(share(self.transport, mine, set[int]))
        rings = [nvlink.ring_order(each, lambda a, b: b in links[a]) for each in groups.values()]
        return tuple(rank for ring in rings for rank in ring)
