"""Keeps the MPI library within a container's small /dev/shm."""

import contextlib
import os

_SMALL_BYTES = 1 << 30


def spare_dev_shm() -> None:
    """Call before MPI starts. A rank that finds /dev/shm full dies of SIGBUS.

    UCX, which both MPICH and Open MPI may run on, puts 4 MiB or more there for each rank. Without
    its "posix" transport it uses System V memory, which does not count against /dev/shm.
    """
    with contextlib.suppress(OSError):
        room = os.statvfs("/dev/shm")
        if room.f_blocks * room.f_frsize < _SMALL_BYTES:
            os.environ.setdefault("UCX_TLS", "^posix")
