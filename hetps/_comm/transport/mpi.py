"""The transport of a real run: non-blocking MPI, the wall clock, and a deadline on every wait."""

import copy
import math
import os
import socket
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from hetps._comm.transport import departures
from hetps._comm.transport.base import CLOSING, NAP_SECONDS, YIELD_SECONDS, Ranks, Transport, pieces
from hetps._comm.transport.channel import share
from hetps._comm.transport.loop import Future, Loop, wait_all
from hetps._comm.transport.world import load_mpi
from hetps._core.devices import Array, as_bytes, device_of, on_gpu, to_host
from hetps._core.errors import HetpsError, PeerTimeoutError

if TYPE_CHECKING:
    from mpi4py import MPI

_Ends = deque[tuple[Array, Future[None]]]

_SPIN_SECONDS = 20e-6  # A wait spins at first, which is quickest where every rank has a core.
# What a rank sent before it left has this long to arrive.
_GRACE_SECONDS = 3.0


@dataclass(slots=True)
class _Transfer:
    """A send or a receive in progress, which has one MPI request for each of its pieces."""

    future: Future[None]
    peer: int
    sending: bool
    pieces_left: int


class MpiTransport(Transport):
    """A transport over MPI, on which no wait lasts longer than `timeout` seconds.

    It works on a private duplicate of `comm`, so that no message of the user's can match.
    """

    def __init__(self, comm: "MPI.Intracomm", timeout: float) -> None:
        self._mpi = load_mpi()
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self.timeout = timeout
        self.hosts = []
        self._start_idle()
        self.comm = self.duplicate(comm)
        self.hosts = self.loop.run(share(self, socket.gethostname(), str))

    def _start_idle(self) -> None:
        self.loop = Loop(time.perf_counter, self._advance)
        self._requests: list[MPI.Request] = []
        self._transfers: list[_Transfer] = []
        self._unmatched: dict[int, tuple[_Ends, _Ends]] = defaultdict(lambda: (deque(), deque()))
        self._exchanging: tuple[list[MPI.Request], list[MPI.Request]] = ([], [])
        """The sends and the receives of the latest `exchange`."""
        self._watched: list[tuple[Callable[[], bool], Future[None], Ranks]] = []
        self.waiting_since: float | None = None
        """The start of a wait that has grown long."""
        self.suspects: Ranks = self.awaited
        """Whom to blame for a long wait. A role that listens to everyone may know better."""

    def for_another_thread(self) -> "MpiTransport":
        """A transport with its own loop on the same MPI communicator. It must use other topics."""
        other = copy.copy(self)
        other._start_idle()
        return other

    def duplicate(self, comm: "MPI.Intracomm") -> "MPI.Intracomm":
        with self._making_a_communicator():
            made, duplicating = comm.Idup()
            self.wait(duplicating.Test, lambda: ())
        return made

    def split(self, color: int) -> "MPI.Intracomm":
        """`MPI_Comm_split`, which has no deadline, so all ranks must be known to have arrived."""
        with self._making_a_communicator():
            return cast("MPI.Intracomm", self.comm.Split(color, self.rank))

    def among(self, ranks: Sequence[int]) -> "MPI.Intracomm":
        """An MPI communicator of `ranks`. Only they call this."""
        with self._making_a_communicator():
            return self.comm.Create_group(self.comm.group.Incl(ranks))

    @contextmanager
    def _making_a_communicator(self) -> Iterator[None]:
        try:
            yield
        except self._mpi.Exception as error:
            raise HetpsError(
                f"MPI could not make another communicator ({str(error).splitlines()[-1]}); "
                "close() those that are no longer needed"
            ) from None

    def send(self, buffer: Array, dest: int, tag: int) -> Future[None]:
        return self._start(self.comm.Isend, buffer, dest, tag, sending=True)

    def receive(self, buffer: Array, source: int, tag: int) -> Future[None]:
        return self._start(self.comm.Irecv, buffer, source, tag, sending=False)

    def _start(
        self, begin: Callable[..., Any], buffer: Array, peer: int, tag: int, sending: bool
    ) -> Future[None]:
        if peer == self.rank:
            return self._to_self(as_bytes(buffer), tag, sending)
        parts = pieces(as_bytes(buffer))
        transfer = _Transfer(Future(), peer, sending, len(parts))
        for piece in parts:
            self._requests.append(begin((piece, self._mpi.BYTE), peer, tag))
            self._transfers.append(transfer)
        return transfer.future

    def _to_self(self, memory: Array, tag: int, sending: bool) -> Future[None]:
        """Copies a message to this rank itself. MPICH would move only 8 KiB of it in each poll."""
        future: Future[None] = Future()
        sends, receives = self._unmatched[tag]
        (sends if sending else receives).append((memory, future))
        if sends and receives:
            (message, sent), (buffer, received) = sends.popleft(), receives.popleft()
            device = device_of(buffer)
            buffer[: len(message)] = device.put(message if on_gpu(buffer) else to_host(message))
            device.finish()
            sent.set(None)
            received.set(None)
        return future

    def exchange(
        self, peers: list[int], outgoing: list[memoryview], incoming: list[memoryview], tag: int
    ) -> None:
        """Bypasses the event loop, which would cost more than the messages do."""
        comm, byte, test = self.comm, self._mpi.BYTE, self._mpi.Request.Testall
        sends, receives = [], []
        for peer, message, buffer in zip(peers, outgoing, incoming, strict=True):
            sends.append(comm.Isend((message, byte), peer, tag))
            receives.append(comm.Irecv((buffer, byte), peer, tag))
        self._exchanging, requests = (sends, receives), sends + receives
        if not test(requests):
            self.wait(
                lambda: test(requests),
                lambda: [p for p, each in zip(peers, receives, strict=True) if not each.Test()],
            )

    def when(self, condition: Callable[[], bool], awaited: Ranks = tuple) -> Future[None]:
        future: Future[None] = Future()
        self._watched.append((condition, future, awaited))
        return future

    def poll(self) -> bool:
        finished = self._mpi.Request.Testsome(self._requests) or ()
        for index in sorted(finished, reverse=True):
            del self._requests[index]
            transfer = self._transfers.pop(index)
            transfer.pieces_left -= 1
            if not transfer.pieces_left:
                transfer.future.set(None)
        if not self._watched:
            return bool(finished)
        met = [future for condition, future, _ in self._watched if condition()]
        for future in met:
            future.set(None)
        self._watched = [watch for watch in self._watched if not watch[1].done]
        return bool(finished or met)

    async def flush(self) -> None:
        """Waits until all that was sent has left."""
        await wait_all([transfer.future for transfer in self._transfers if transfer.sending])

    def abandon(self) -> None:
        """Withdraws the receives still posted, which MPI would complain of when it ends."""
        for request, transfer in zip(self._requests, self._transfers, strict=True):
            if not transfer.sending:
                request.Cancel()
        for request in filter(None, self._exchanging[1]):
            request.Cancel()
            request.Test()
        self._watched.clear()
        self.poll()

    def close(self, *sharing: "MpiTransport") -> None:
        """Frees the MPI communicator. Call on every rank, with the other transports that use it.

        Messages that nobody received are discarded first. MPI would leave their senders waiting,
        and could deliver them to a later communicator that gets the same context.
        """
        mpi, last, status = self._mpi, CLOSING.tag(), self._mpi.Status()
        sending = set(self.peers())
        requests = [self.comm.Isend(b"", peer, last) for peer in sending]
        for each in (self, *sharing):
            each.abandon()
            requests += [*each._requests, *each._exchanging[0], *each._exchanging[1]]

        def drained() -> bool:
            while message := self.comm.Improbe(status=status):
                requests.append(message.Irecv(bytearray(status.Get_count())))
                if status.tag == last:
                    sending.remove(status.source)
            return mpi.Request.Testall(requests) and not sending

        self.wait(drained, lambda: sending)
        self.comm.Free()
        for each in (self, *sharing):
            each._start_idle()  # Lets go of the buffers.

    def wait_for(self, absent: Callable[[], list[int]]) -> None:
        def arrived() -> bool:
            # An absent rank may be stuck on a send of ours or the user's that needs MPI to run.
            self.comm.Iprobe()
            return not absent()

        self.wait(arrived, absent)

    def _advance(self, until: float) -> None:
        if until == math.inf:
            self.wait(self.poll, self.suspects)
            return
        while not self.poll() and (left := until - time.perf_counter()) > 0:
            time.sleep(min(left, NAP_SECONDS))

    def awaited(self) -> set[int]:
        """The ranks that this one is waiting for."""
        sources = {transfer.peer for transfer in self._transfers if not transfer.sending}
        watched = {rank for *_, ranks in self._watched for rank in ranks()}
        peers = watched or sources or {transfer.peer for transfer in self._transfers}
        return peers - {self.rank} or peers

    def wait(self, finished: Callable[[], bool], awaited: Ranks) -> None:
        """Polls `finished`. If that takes too long, the error names the `awaited` ranks."""
        start, next_check = time.perf_counter(), _GRACE_SECONDS
        while not finished():
            waited = time.perf_counter() - start
            if waited > self.timeout:
                raise PeerTimeoutError(
                    f"rank {self.rank} waited {self.timeout:g} s for {self._names(awaited())}. "
                    "Look for what holds them up, or raise the timeout if they are only slow."
                )
            if waited > next_check:
                next_check += 1
                if (ranks := list(awaited())) and (gone := departures.among(self.comm, ranks)):
                    raise PeerTimeoutError(
                        f"rank {self.rank} is waiting for {self._names(gone)}, whose program has "
                        "ended. Every rank must make the same calls before it exits."
                    )
            if waited > YIELD_SECONDS:
                self.waiting_since = start
                time.sleep(NAP_SECONDS)
            elif waited > _SPIN_SECONDS:
                os.sched_yield()
        self.waiting_since = None

    def _names(self, ranks: Iterable[int]) -> str:
        hosts = self.hosts  # Unknown until the ranks have first met.
        names = [f"rank {n} on {hosts[n]}" if hosts else f"rank {n}" for n in sorted(ranks)]
        creating = "the other ranks to create the communicator"
        return ", ".join(names) or ("its GPU or its data" if self._watched else creating)
