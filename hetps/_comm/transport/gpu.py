"""A transport that also takes buffers on a GPU.

MPI knows nothing of streams, so a transfer first waits for the work that was on the current stream
when it began. It holds its buffers until its copies have ended, so any stream may use them next.
Copies run on two side streams, beside the reductions and each other:

    staged   GPU --copy--> pinned ==MPI==> pinned --copy--> GPU
    IPC      GPU --copy--> a slot of the sender's mailbox --copy--> GPU

Staged and CUDA-aware pieces are those of a host buffer, so the other end may be either. But between
two GPUs of one host, a message must be on the GPU at both ends or at neither.
"""

from collections.abc import Callable, Coroutine
from typing import Any

import numpy as np

from hetps._comm.transport.base import NativeView, Ranks, Transport, pieces, reply_tag
from hetps._comm.transport.loop import Future, Queue, wait_all
from hetps._comm.transport.mpi import MpiTransport
from hetps._comm.transport.routes import SLOTS, Routes, TransferPath
from hetps._core.devices import Array, Gpu, as_bytes, on_gpu

_Mover = Callable[[Array, int, int], Coroutine[Any, Any, None]]

_SIGNAL = np.empty(0, np.uint8)


class GpuTransport(Transport):
    """Wraps an MPI transport, and moves GPU buffers along the path that `routes` gives."""

    def __init__(self, mpi: MpiTransport, device: Gpu, routes: Routes) -> None:
        self.rank, self.size, self.hosts, self.loop = mpi.rank, mpi.size, mpi.hosts, mpi.loop
        self._mpi, self.device, self._mailboxes = mpi, device, routes.mailboxes
        self._paths = [routes.path(self.rank, peer) for peer in range(self.size)]
        for peer in mpi.neighbors:
            # The peer's host buffers come through shared memory, where MPI would not see them.
            if routes.path(peer, self.rank) is TransferPath.STAGED:
                self._paths[peer] = TransferPath.STAGED
        self._paths[self.rank] = TransferPath.MPI  # Whose transport makes that a plain copy.
        self._outward, self._inward = device.side_stream(), device.side_stream()
        self._latest: dict[tuple[bool, int, int], Future[None]] = {}
        self._free_slots: Queue[int] = Queue()
        for slot in range(SLOTS):
            self._free_slots.put(slot)

    def send(self, buffer: Array, dest: int, tag: int) -> Future[None]:
        movers = {TransferPath.IPC: self._send_by_ipc, TransferPath.STAGED: self._send_staged}
        return self._start(buffer, dest, tag, True, movers.get(self._paths[dest]))

    def receive(self, buffer: Array, source: int, tag: int) -> Future[None]:
        movers = {TransferPath.IPC: self._receive_by_ipc, TransferPath.STAGED: self._receive_staged}
        return self._start(buffer, source, tag, False, movers.get(self._paths[source]))

    def native(self) -> NativeView:
        return self._mpi.native()

    def poll(self) -> bool:
        return self._mpi.poll()

    def when(self, condition: Callable[[], bool], awaited: Ranks = tuple) -> Future[None]:
        return self._mpi.when(condition, awaited)

    async def flush(self) -> None:
        await wait_all([last for (sending, _, _), last in self._latest.items() if sending])
        await self._mpi.flush()

    def _start(
        self, buffer: Array, peer: int, tag: int, sending: bool, mover: _Mover | None
    ) -> Future[None]:
        plain = self._mpi.send if sending else self._mpi.receive
        buffer = buffer if buffer.size else _SIGNAL
        before = self._latest.get((sending, peer, tag))
        if not on_gpu(buffer) and (before is None or before.done):
            return plain(buffer, peer, tag)
        queued = self.device.mark() if on_gpu(buffer) else None

        async def transfer() -> None:
            if before:
                await before  # Messages with one tag must not overtake each other.
            if queued:
                await self._reached(queued)
            if queued and mover:
                await mover(as_bytes(buffer), peer, tag)
            else:
                await plain(buffer, peer, tag)

        self._latest[sending, peer, tag] = started = self.loop.spawn(transfer())
        return started

    def _reached(self, event: Any) -> Future[None]:
        return self.when(lambda: self.device.reached(event))

    async def _copy(self, target: Array, source: Array, stream: Any) -> None:
        await self._reached(self.device.copy(target, source, stream))

    async def _send_staged(self, memory: Array, peer: int, tag: int) -> None:
        sends: list[Future[None]] = []
        for piece in pieces(memory):
            await wait_all(sends[-2:-1])  # Two buffers: one fills while the other is on the wire.
            pinned = self.device.pinned(len(piece))
            await self._copy(pinned, piece, self._outward)
            sends.append(self._mpi.send(pinned, peer, tag))
        await wait_all(sends)

    async def _receive_staged(self, memory: Array, peer: int, tag: int) -> None:
        copies: list[Future[None]] = []
        for piece in pieces(memory):
            await wait_all(copies[-2:-1])
            pinned = self.device.pinned(len(piece))
            await self._mpi.receive(pinned, peer, tag)
            copies.append(self.loop.spawn(self._copy(piece, pinned, self._inward)))
        await wait_all(copies)

    async def _send_by_ipc(self, memory: Array, peer: int, tag: int) -> None:
        async def reclaim(slot: int) -> None:
            await self._mpi.receive(_SIGNAL, peer, reply_tag(tag))
            self._free_slots.put(slot)

        # All peers share the slots, so none is filled before its reader is known to be waiting.
        await self._mpi.receive(_SIGNAL, peer, reply_tag(tag))
        lent = []
        for piece in pieces(memory):
            slot = await self._free_slots.get()
            await self._copy(self._mailboxes[self.rank][slot, : len(piece)], piece, self._outward)
            self._mpi.send(np.array([slot]), peer, tag)
            lent.append(self.loop.spawn(reclaim(slot)))
        await wait_all(lent)

    async def _receive_by_ipc(self, memory: Array, peer: int, tag: int) -> None:
        await self._mpi.send(_SIGNAL, peer, reply_tag(tag))
        for piece in pieces(memory):
            await self._mpi.receive(slot := np.array([0]), peer, tag)
            await self._copy(piece, self._mailboxes[peer][int(slot[0]), : len(piece)], self._inward)
            await self._mpi.send(_SIGNAL, peer, reply_tag(tag))
