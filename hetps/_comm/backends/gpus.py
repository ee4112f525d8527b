"""What a communicator needs for GPU buffers. It is set up at its first call on them."""

import sys

from hetps._comm.backends import nvlink
from hetps._comm.backends.nccl import Nccl
from hetps._comm.transport.channel import share
from hetps._comm.transport.gpu import GpuTransport
from hetps._comm.transport.mpi import MpiTransport
from hetps._comm.transport.routes import survey
from hetps._core.devices import Gpu
from hetps._core.errors import HetpsError, PeerTimeoutError

_announced: set[str] = set()


class GpuContext:
    """Construct it on every rank, with `device` current."""

    def __init__(self, mpi: MpiTransport, device: Gpu) -> None:
        self.device, self._mpi = device, mpi
        self.routes = survey(mpi, device)
        self._fall_backs = self.routes.fall_backs()
        self.transport = GpuTransport(mpi, device, self.routes)
        self.order = self._ring_order()
        self.nccl: Nccl | None = None
        self.why_no_nccl = ""
        try:
            self.nccl = Nccl(mpi, device, self.routes)
        except PeerTimeoutError:
            raise
        except HetpsError as error:
            self.why_no_nccl = str(error)

    def close_ipc(self) -> None:
        """Lets go of the other ranks' memory. CUDA forbids them to free it before that."""
        mailboxes = self.routes.mailboxes
        for rank in mailboxes.keys() - {self._mpi.rank}:
            del mailboxes[rank]

    def announce_fall_backs(self, from_nccl: bool) -> None:
        """Says once why a plan is about to run slower than the user might expect."""
        notes = list(self._fall_backs)
        if from_nccl and self.why_no_nccl and self._mpi.size > 1:
            notes.append(f"using hetps's own algorithms, since {self.why_no_nccl}")
        for note in notes if self._mpi.rank == 0 else ():
            if note not in _announced:
                _announced.add(note)
                print(f"hetps: {note}.", file=sys.stderr, flush=True)

    def _ring_order(self) -> tuple[int, ...]:
        hosts, seats = self._mpi.hosts, self.routes.seats
        groups = {host: [n for n, h in enumerate(hosts) if h == host] for host in hosts}
        near = groups[hosts[self._mpi.rank]]
        found = nvlink.linked_to(self.device.bus, [seat.bus for n in near if (seat := seats[n])])
        mine = {rank for rank, linked in zip(near, found, strict=True) if linked}
        links = self._mpi.loop.run(share(self._mpi, mine, set[int]))
        circles = (
            nvlink.ring_order(group, lambda a, b: b in links[a]) for group in groups.values()
        )
        return tuple(rank for circle in circles for rank in circle)
