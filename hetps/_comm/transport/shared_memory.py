"""Memory that all ranks on one host can reach."""

import contextlib
import ctypes
import mmap
import os
import secrets
from pathlib import Path

from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import share

_LIBC = ctypes.CDLL(None)  # conda-forge's Python has no os.memfd_create.
_CLOSE_ON_EXEC = 1


def is_allowed(feature: str) -> bool:
    """Whether the user has left a feature on, such as "SHARED_MEMORY"."""
    return os.environ.get(f"HETPS_{feature}") != "0"


async def map_shared(transport: Transport, nbytes: int, sparse: bool = False) -> mmap.mmap | None:
    """Zeroed memory on every rank, or None on every rank if any cannot have it.

    It is an anonymous file of rank 0's, opened through /proc. Having no name, it takes no room
    in /dev/shm, is closed to other users, and goes with the last rank, however that one ends.
    If it is `sparse`, each page is made when it is first touched.
    """
    memory, offer = None, None
    with contextlib.ExitStack() as until_all_have_mapped:
        if transport.rank == 0 and hasattr(_LIBC, "memfd_create"):
            with contextlib.suppress(OSError):
                name = f"hetps-{secrets.token_hex(16)}"
                if (descriptor := _LIBC.memfd_create(name.encode(), _CLOSE_ON_EXEC)) < 0:
                    raise OSError
                until_all_have_mapped.callback(os.close, descriptor)
                os.posix_fallocate(descriptor, nbytes - 1 if sparse else 0, 1 if sparse else nbytes)
                offer = (f"/proc/{os.getpid()}/fd/{descriptor}", name)
        offer = (await share(transport, offer, tuple[str, str] | None))[0]
        if offer:
            memory = _map(*offer, nbytes)
        everywhere = all(await share(transport, memory is not None, bool))
    return memory if everywhere else None


def _map(path: str, name: str, nbytes: int) -> mmap.mmap | None:
    with contextlib.suppress(OSError):
        # In another container the same path may lead to some other process's file.
        if name in str(Path(path).readlink()):
            with Path(path).open("r+b") as file:
                return mmap.mmap(file.fileno(), nbytes)
    return None
