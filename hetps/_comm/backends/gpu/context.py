"""What a process group needs for GPU buffers."""

from hetps._comm.backends.gpu import nvlink, set_up
from hetps._comm.backends.gpu.backend import KernelBackend
from hetps._comm.backends.gpu.nccl import NcclBackend
from hetps._comm.backends.gpu.stream import CollectiveStream
from hetps._comm.backends.plans import GPU_SLICE, PlanBackend
from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import share, together
from hetps._comm.transport.routes import Routes
from hetps._comm.transport.subgroup import SubgroupTransport
from hetps._core.devices import Gpu
from hetps._core.errors import HetpsError, PeerTimeoutError
from hetps._core.log import logger

_announced: set[str] = set()


class GpuContext:
    """This rank's GPU, the paths to the others' GPUs, the best ring, the kernel and NCCL.

    Construct it on every rank, with `device` current. `transport` moves GPU buffers. Unless
    `may_spin`, it does without the kernel and NCCL, both of which wait for peers on the GPU.
    """

    def __init__(
        self,
        transport: Transport,
        device: Gpu,
        routes: Routes,
        stream: CollectiveStream,
        may_spin: bool = True,
    ) -> None:
        self.transport, self.device, self.routes, self.stream = transport, device, routes, stream
        hosts = transport.hosts
        self._local = [rank for rank, host in enumerate(hosts) if host == hosts[transport.rank]]
        self._fall_backs = routes.fall_backs()
        self.plans = PlanBackend(transport, GPU_SLICE, self._ring_order())
        """Runs any plan, with the host starting each step."""
        self.kernel: KernelBackend | None = None
        self.nccl: NcclBackend | None = None
        self.why_no_kernel = "" if may_spin else "it serves another group of these ranks"
        self.why_no_nccl = "" if may_spin else "NCCL serves another group of these ranks"
        if may_spin:
            self._start_kernel()
            self._start_nccl()

    def _start_kernel(self) -> None:
        transport, local, reason = self.transport, self._local, ""
        together(transport, set_up.is_wanted)
        try:
            if len(local) > 1:
                host = SubgroupTransport(transport, local)
                executor = set_up.connect(host, self.device, self.routes.among(local))
                self.kernel = KernelBackend(self.plans, local, executor, self.stream)
        except set_up.NoKernelError as error:
            reason = str(error)
        self.why_no_kernel = next(
            filter(None, transport.loop.run(share(transport, reason, str))), ""
        )

    def _start_nccl(self) -> None:
        try:
            self.nccl = NcclBackend(self.transport, self.device, self.routes, self.stream)
        except PeerTimeoutError:
            raise
        except HetpsError as error:
            self.why_no_nccl = str(error)

    def close(self, abort: bool) -> None:
        """Every rank calls it. With `abort` it waits for nobody, and ends the GPU's waits."""
        for backend in filter(None, (self.kernel, self.nccl)):
            backend.close(abort)

    def close_ipc(self) -> None:
        """Lets go of the other ranks' memory. CUDA forbids them to free it before that."""
        self.stream.drain()
        self.routes.close_ipc(self.transport.rank)
        if self.kernel:
            self.kernel.close_ipc()

    def announce_fall_backs(self, from_nccl: bool) -> None:
        """Says once why a plan is about to run slower than the user might expect."""
        notes = list(self._fall_backs)
        if self.why_no_kernel:
            notes.append(
                f"the host drives the GPUs in place of the kernel, since {self.why_no_kernel}"
            )
        if from_nccl and self.why_no_nccl and self.transport.size > 1:
            notes.append(f"using hetps's own algorithms, since {self.why_no_nccl}")
        for note in notes if self.transport.rank == 0 else ():
            if note not in _announced:
                _announced.add(note)
                logger.info(note)

    def _ring_order(self) -> tuple[int, ...]:
        hosts, gpus, near = self.transport.hosts, self.routes.gpus, self._local
        groups = {host: [n for n, h in enumerate(hosts) if h == host] for host in hosts}
        found = nvlink.linked_to(self.device.bus, [gpu.bus for n in near if (gpu := gpus[n])])
        mine = {rank for rank, linked in zip(near, found, strict=True) if linked}
        links = self.transport.loop.run(share(self.transport, mine, set[int]))
        rings = [nvlink.ring_order(each, lambda a, b: b in links[a]) for each in groups.values()]
        return tuple(rank for ring in rings for rank in ring)
