"""Tells the other ranks when a rank's program has ended, so that none waits for it in vain.

`sys.exit` on one rank raises no exception that a hook could see. MPI keeps that rank in
MPI_Finalize, and the others in their next call.
"""

import atexit
import os
import time
from typing import TYPE_CHECKING

from hetps._comm.transport.world import load_mpi

if TYPE_CHECKING:
    from mpi4py import MPI

_NAP_SECONDS = 2e-3

_everyone: "MPI.Intracomm | None" = None
_key: int | None = None
_all_gone = False


def watch(everyone: "MPI.Intracomm") -> None:
    """Call on every rank, with a communicator of all ranks that has no other use."""
    global _everyone, _key
    _everyone, mpi, process = everyone, load_mpi(), os.getpid()
    # MPI deletes this attribute as it begins to finalise, which a program may ask for by itself.
    _key = mpi.Comm.Create_keyval(delete_fn=lambda *_: _announce_exit())
    mpi.COMM_SELF.Set_attr(_key, True)
    atexit.register(lambda: leave() if os.getpid() == process else None)


def leave() -> None:
    """Says that this rank's program has ended, and returns when all have."""
    if not _all_gone:
        load_mpi().COMM_SELF.Delete_attr(_key)


def among(comm: "MPI.Intracomm", ranks: list[int]) -> list[int]:
    """Those of these ranks of `comm` that have left."""
    everyone = _everyone
    if everyone is None:
        return []
    in_world = comm.group.Translate_ranks(ranks, everyone.group)
    pairs = zip(ranks, in_world, strict=True)
    return [rank for rank, known in pairs if known >= 0 and (_all_gone or everyone.Iprobe(known))]


def _announce_exit() -> None:
    """Tells every rank, and waits for all of them as MPI_Finalize would, but asleep."""
    global _all_gone
    assert _everyone
    ranks = range(_everyone.size)
    requests = [_everyone.Isend(b"", rank) for rank in ranks]
    requests += [_everyone.Irecv(bytearray(), rank) for rank in ranks]
    while not load_mpi().Request.Testall(requests):
        time.sleep(_NAP_SECONDS)
    _all_gone = True
