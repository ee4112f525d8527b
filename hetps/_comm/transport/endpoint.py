"""Sets up the C extension's end of a transport: MPI called from C, and queues in shared memory.

Each ordered pair of ranks on a host has a queue, whose pages are made on first use.
native/queue.h explains how a message goes through it.
"""

import ctypes
import functools
import mmap
import os
import secrets
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from hetps._comm.transport.base import OVERFLOW_OFFSET, SLOTS, Transport
from hetps._comm.transport.channel import share
from hetps._comm.transport.shared_memory import is_allowed, map_shared
from hetps._comm.transport.subgroup import SubgroupTransport
from hetps._comm.transport.world import load_mpi
from hetps._core.devices import address

if TYPE_CHECKING:
    from mpi4py import MPI

    from hetps._comm._native import Endpoint

_FUNCTIONS = ("MPI_Isend", "MPI_Irecv", "MPI_Iprobe", "MPI_Test", "MPI_Cancel")
_RING_BYTES_PER_RANK, _SHORTEST_RING, _LONGEST_RING = 4 << 20, 64 << 10, 256 << 10


class Connection(NamedTuple):
    """An endpoint, the ranks that it has queues to, and whether it may reach into their memory."""

    endpoint: "Endpoint | None"
    neighbors: frozenset[int] = frozenset()
    single_copy: bool = False


NO_CONNECTION = Connection(None)


class _Process(NamedTuple):
    """What a rank tells the others on its host. Reading its secret proves that they can."""

    shares_memory: bool
    number: int
    secret: bytes
    secret_address: int


def has_extension() -> bool:
    try:
        from hetps._comm import _native  # noqa: F401
    except ImportError:
        return False
    return is_allowed("EXTENSION")


def is_possible() -> bool:
    """Whether this rank has the extension, and an MPI that it can call."""
    return has_extension() and bool(_mpi_functions())


@functools.cache
def _mpi_functions() -> tuple[int, ...]:
    """The addresses of MPI's functions in mpi4py's library, or none if it is of an unknown kind."""
    mpi = load_mpi()
    library = ctypes.CDLL(mpi.__file__)
    sizes = {mpi._sizeof(kind) for kind in (mpi.Comm, mpi.Datatype, mpi.Request)}
    if sizes not in ({4}, {8}) or not all(hasattr(library, name) for name in _FUNCTIONS):
        return ()
    return tuple(
        cast(int, ctypes.cast(library[name], ctypes.c_void_p).value) for name in _FUNCTIONS
    )


async def connect(transport: Transport, comm: "MPI.Intracomm") -> Connection:
    """Call it on every rank of `transport`, whose messages go by `comm`."""
    from hetps._comm import _native

    mpi, me, hosts = load_mpi(), transport.rank, transport.hosts
    handles = (
        mpi._sizeof(mpi.Comm) == ctypes.sizeof(ctypes.c_void_p),
        comm.handle,
        mpi.BYTE.handle,
    )
    tags = (SLOTS.tag(), OVERFLOW_OFFSET)
    endpoint = _native.Endpoint(_mpi_functions(), *handles, me, transport.size, *tags)
    ranks = [rank for rank, host in enumerate(hosts) if host == hosts[me]]
    if len(ranks) == 1:
        return Connection(endpoint)

    local, secret = SubgroupTransport(transport, ranks), np.frombuffer(secrets.token_bytes(16))
    mine = _Process(is_allowed("SHARED_MEMORY"), os.getpid(), secret.tobytes(), address(secret))
    processes = await share(local, mine, _Process)
    ring = min(max(_RING_BYTES_PER_RANK // len(ranks), _SHORTEST_RING), _LONGEST_RING)
    queue_bytes = _native.QUEUE_HEADER_BYTES + ring // mmap.PAGESIZE * mmap.PAGESIZE
    if not all(each.shares_memory for each in processes):
        return Connection(endpoint)
    if not (memory := await map_shared(local, len(ranks) ** 2 * queue_bytes, sparse=True)):
        return Connection(endpoint)

    def can_read(other: _Process) -> bool:
        found = bytearray(len(other.secret))
        return (
            _native.read_from(other.number, other.secret_address, found) and found == other.secret
        )

    able = is_allowed("SINGLE_COPY") and all(map(can_read, processes))
    single_copy = all(await share(local, able, bool))
    table = np.array([ranks, [each.number for each in processes]], np.int64).T.tobytes()
    endpoint.add_neighbors(memory, table, single_copy)
    return Connection(endpoint, frozenset(ranks) - {me}, single_copy)
