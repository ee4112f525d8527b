"""Memory that all ranks on one host can reach."""

import contextlib
import ctypes
import mmap
import os
import secrets
import weakref
from pathlib import Path
from typing import NamedTuple

from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import share

_LIBC = ctypes.CDLL(None)  # conda-forge's Python has no os.memfd_create.
_CLOSE_ON_EXEC = 1


def is_allowed(feature: str) -> bool:
    """Whether the user has left a feature on, such as "SHARED_MEMORY"."""
    return os.environ.get(f"HETPS_{feature}") != "0"


class MemoryAddress(NamedTuple):
    """How another process of this host finds a `MemoryFile`."""

    path: str
    name: str

    def map(self, access: int = mmap.ACCESS_WRITE) -> mmap.mmap | None:
        with contextlib.suppress(OSError):
            # In another container the same path may lead to some other process's file.
            if self.name in str(Path(self.path).readlink()):
                with Path(self.path).open("r+b") as file:
                    return mmap.mmap(file.fileno(), 0, access=access)
        return None


class MemoryFile:
    """An anonymous file of zeros, which others open through /proc for as long as this object lives.

    Having no name, it takes no room in /dev/shm, is closed to other users, and goes with the last
    process that maps it, however that one ends. If it is `sparse`, each page is made when it is
    first touched. Raises `OSError` if the system cannot make it.
    """

    def __init__(self, nbytes: int, sparse: bool = False) -> None:
        name, create = f"hetps-{secrets.token_hex(16)}", getattr(_LIBC, "memfd_create", None)
        if not create or (descriptor := create(name.encode(), _CLOSE_ON_EXEC)) < 0:
            raise OSError("memfd_create failed")
        weakref.finalize(self, os.close, descriptor)
        os.posix_fallocate(descriptor, nbytes - 1 if sparse else 0, 1 if sparse else nbytes)
        self.address = MemoryAddress(f"/proc/{os.getpid()}/fd/{descriptor}", name)


async def map_shared(transport: Transport, nbytes: int, sparse: bool = False) -> mmap.mmap | None:
    """A new `MemoryFile` of rank 0's, mapped on every rank; or None on every rank."""
    file = None
    with contextlib.suppress(OSError):
        file = None if transport.rank else MemoryFile(nbytes, sparse)
    address = (await share(transport, file and file.address, MemoryAddress | None))[0]
    memory = address.map() if address else None
    return memory if all(await share(transport, memory is not None, bool)) else None
