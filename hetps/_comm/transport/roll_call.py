"""Finds out which ranks have not come to a handshake.

In a handshake of log n rounds, the rank that one waits for may only be waiting for another. So a
rank that has waited long tells every rank which handshake it is in, and those that are waiting in
it too say so in return. Whoever stays silent is absent.
"""

from typing import TYPE_CHECKING

from hetps._comm.transport.base import ROLL_CALL, Ranks
from hetps._comm.transport.world import load_mpi

if TYPE_CHECKING:
    from mpi4py import MPI

_TAG, _NUMBER_BYTES = ROLL_CALL.tag(), 8


class RollCall:
    """What this rank has told the others, and heard from them, of their latest handshakes."""

    def __init__(self, comm: "MPI.Intracomm") -> None:
        self._comm = comm
        self._heard: dict[int, int] = {}
        self._told: dict[int, int] = {}
        self.urgent = 0
        """A handshake in which to ask all ranks without further delay."""
        self.sends: list[MPI.Request] = []

    def answer(self, meeting: int, everyone: bool) -> None:
        """Tells the ranks that have asked, or `everyone`, that this one is in that handshake."""
        mpi, status = load_mpi(), load_mpi().Status()
        while message := self._comm.Improbe(mpi.ANY_SOURCE, _TAG, status):
            message.Recv(number := bytearray(_NUMBER_BYTES))
            self._heard[status.source] = int.from_bytes(number)
        asking = (rank for rank, heard in self._heard.items() if heard >= meeting)
        for rank in range(self._comm.size) if everyone or self.urgent == meeting else asking:
            if rank != self._comm.rank and self._told.get(rank) != meeting:
                self._told[rank] = meeting
                self.sends.append(self._comm.Isend(meeting.to_bytes(_NUMBER_BYTES), rank, _TAG))
        self.sends = [send for send in self.sends if not send.Test()]

    def absent(self, meeting: int, partners: Ranks) -> list[int]:
        """The ranks that are not known to have come. If all have, the `partners` hold it up."""
        silent = (rank for rank in range(self._comm.size) if self._heard.get(rank, 0) < meeting)
        return [rank for rank in silent if rank != self._comm.rank] or list(partners())
