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
        self,
        transport: Transport,
        device: Gpu,
        routes: Routes,
        concurrent: bool = False,
        may_use_nccl: bool = True,
    ) -> None:
        self.transport, self.device, self.routes = transport, device, routes
        self._fall_backs, self.order = routes.fall_backs(), self._ring_order()
        self.nccl: NcclBackend | None = None
        self.why_no_nccl = "NCCL serves another group of these ranks"
        try:
            if may_use_nccl:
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
        hosts, seats = self.transport.hosts, self.routes.seats
        groups = {host: [n for n, h in enumerate(hosts) if h == host] for host in hosts}
        near = groups[hosts[self.transport.rank]]
        found = nvlink.linked_to(self.device.bus, [seat.bus for n in near if (seat := seats[n])])
        mine = {rank for rank, linked in zip(near, found, strict=True) if linked}
        links = self.transport.loop.run(share(self.transport, mine, set[int]))
        circles = (
            nvlink.ring_order(group, lambda a, b: b in links[a]) for group in groups.values()
        )
        return tuple(rank for circle in circles for rank in circle)
