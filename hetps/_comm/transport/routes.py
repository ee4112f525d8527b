"""Which GPU each rank has, and how GPU buffers travel between each pair of ranks."""

import ctypes
import os
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum

import msgspec
import numpy as np

from hetps._comm.transport import ipc
from hetps._comm.transport.base import PIECE_BYTES
from hetps._comm.transport.channel import share, together
from hetps._comm.transport.mpi import MpiTransport
from hetps._comm.transport.world import load_mpi
from hetps._core.devices import HOST, Array, Device, Gpu, gpu, to_host
from hetps._core.devices.cuda import count_gpus
from hetps._core.errors import InputError

SLOTS = 8


class TransferPath(Enum):
    """What carries a GPU buffer between two ranks."""

    IPC = "CUDA IPC"
    MPI = "CUDA-aware MPI"
    STAGED = "pinned host memory"


class GpuInfo(msgspec.Struct, frozen=True):
    """A rank's GPU, as other ranks know it."""

    host: str
    identity: str
    bus: str
    label: str
    aware: bool
    """Whether the rank's MPI is CUDA-aware."""


@dataclass
class Routes:
    """Each rank's GPU, and the transfer path between each pair of ranks. `survey` makes it.

    For CUDA IPC a rank has a *mailbox*: GPU memory that the other ranks of its host can read,
    divided into `SLOTS` slots of one piece each.
    """

    gpus: list[GpuInfo | None]
    """None for a rank without a GPU."""
    reaches: list[list[int]]
    """For each rank, those whose mailbox it could open and read."""
    mailboxes: dict[int, Array] = field(default_factory=dict)
    """By rank: a row of bytes for each slot, in that rank's GPU."""

    def path(self, rank: int, peer: int) -> TransferPath:
        """How `rank` moves its end. Only IPC needs the other end to do the same."""
        if peer in self.reaches[rank] and rank in self.reaches[peer]:
            return TransferPath.IPC
        info = self.gpus[rank]
        return TransferPath.MPI if info and info.aware else TransferPath.STAGED

    @property
    def shares_gpus(self) -> bool:
        identities = [(info.host, info.identity) for info in self.gpus if info]
        return len(set(identities)) < len(identities)

    def among(self, ranks: Sequence[int]) -> "Routes":
        """As a subgroup of these ranks sees them."""
        reaches = [[n for n, peer in enumerate(ranks) if peer in self.reaches[r]] for r in ranks]
        return Routes([self.gpus[rank] for rank in ranks], reaches)

    def close_ipc(self, rank: int) -> None:
        """Lets go of all mailboxes but that of `rank`. CUDA forbids freeing them before that."""
        for peer in self.mailboxes.keys() - {rank}:
            del self.mailboxes[peer]

    def pairs(self) -> dict[TransferPath, list[tuple[int, int]]]:
        """The pairs of ranks that use each path."""
        found = defaultdict(list)
        for rank in (rank for rank, info in enumerate(self.gpus) if info):
            for peer, info in enumerate(self.gpus):
                if peer > rank or not info:
                    found[self.path(rank, peer)].append((rank, peer))
        return found

    def describe(self) -> Iterator[tuple[TransferPath, str]]:
        for path, pairs in self.pairs().items():
            listed = ", ".join(f"{a}-{b}" for a, b in pairs[:8]) + ", ..." * (len(pairs) > 8)
            text = f"GPU buffers go through {path.value} between ranks {listed}"
            if path is TransferPath.STAGED:
                text += (
                    ", which CUDA IPC does not join; the MPI does not say that it is CUDA-aware "
                    "(if it is, set HETPS_CUDA_AWARE_MPI=1)"
                )
            yield path, text

    def fall_backs(self) -> list[str]:
        """A note for the user if some buffers take the slow path, through host memory."""
        return [text for path, text in self.describe() if path is TransferPath.STAGED]


def bind(transport: MpiTransport, name: str) -> Device:
    """Resolves "cpu", "cuda:N" or "cuda", for which a host's ranks take its GPUs in turn."""
    hosts, me = transport.hosts, transport.rank
    names = transport.loop.run(share(transport, name, str))

    def find() -> Device:
        if name == "cpu":
            return HOST
        turn = sum(hosts[rank] == hosts[me] and names[rank] != "cpu" for rank in range(me))
        return gpu(turn % count_gpus() if name == "cuda" else int(name.partition(":")[2]))

    return together(transport, find)


def mpi_is_cuda_aware() -> bool:
    if (told := os.environ.get("HETPS_CUDA_AWARE_MPI")) is not None:
        if told not in ("0", "1"):
            raise InputError(f"HETPS_CUDA_AWARE_MPI must be 0 or 1, not {told!r}.")
        return told == "1"
    query = getattr(ctypes.CDLL(load_mpi().__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query())


def survey(transport: MpiTransport, device: Device) -> Routes:
    """Finds the routes. Call it on every rank.

    IPC counts as working only where a secret has been read through it.
    """
    run, me = transport.loop.run, transport.rank
    mine = together(transport, lambda: _gpu_info(transport.hosts[me], device))
    routes = Routes(run(share(transport, mine, GpuInfo | None)), [])
    on_host = [n for n, info in enumerate(routes.gpus) if mine and info and info.host == mine.host]
    neighbours = [rank for rank in on_host if rank != me]
    offer = None
    if isinstance(device, Gpu) and neighbours and os.environ.get("HETPS_CUDA_IPC") != "0":
        with suppress(RuntimeError, MemoryError):
            routes.mailboxes[me], offer = _offer(device)
    offers = run(share(transport, offer, tuple[bytes, bytes] | None))
    for rank in neighbours if offer else ():
        if isinstance(device, Gpu) and (theirs := offers[rank]):
            with suppress(RuntimeError):
                routes.mailboxes[rank] = _open(device, *theirs)
    routes.reaches = run(share(transport, sorted(routes.mailboxes.keys() - {me}), list[int]))
    return routes


def _gpu_info(host: str, device: Device) -> GpuInfo | None:
    if not isinstance(device, Gpu):
        return None
    label = f"{device.name} ({device.model})"
    return GpuInfo(host, device.identity, device.bus, label, mpi_is_cuda_aware())


def _offer(device: Gpu) -> tuple[Array, tuple[bytes, bytes]]:
    (memory, handle), secret = ipc.allocate(device, SLOTS * PIECE_BYTES), secrets.token_bytes(16)
    memory[: len(secret)] = device.put(np.frombuffer(secret, np.uint8))
    device.finish()
    return memory.reshape(SLOTS, -1), (handle, secret)


def _open(device: Gpu, handle: bytes, secret: bytes) -> Array:
    memory = ipc.open_(device, handle, SLOTS * PIECE_BYTES)
    if to_host(memory[: len(secret)]).tobytes() != secret:
        raise RuntimeError("the handle leads to other memory")
    return memory.reshape(SLOTS, -1)
