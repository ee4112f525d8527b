"""The transport of a real run: MPI and shared memory, the wall clock, and deadlines."""

import copy
import math
import os
import socket
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from hetps._comm.transport import departures, endpoint
from hetps._comm.transport.base import (
    CLOSING,
    NAP_SECONDS,
    YIELD_SECONDS,
    NativeView,
    Ranks,
    Transport,
    pieces,
)
from hetps._comm.transport.channel import share
from hetps._comm.transport.loop import Future, Loop, wait_all
from hetps._comm.transport.roll_call import RollCall
from hetps._comm.transport.world import load_mpi
from hetps._core.devices import Array, as_bytes, device_of, on_gpu, to_host
from hetps._core.errors import HetpsError, PeerTimeoutError

if TYPE_CHECKING:
    from mpi4py import MPI

    from hetps._comm import _native

_Ends = deque[tuple[Array, Future[None]]]

_SPIN_SECONDS = 20e-6  # A wait spins at first, which is quickest where every rank has a core.
# What a rank sent before it left has this long to arrive.
_GRACE_SECONDS = 3.0


@dataclass(slots=True)
class _Transfer:
    """A send or a receive in progress, which has a request for each of its pieces."""

    future: Future[None]
    peer: int
    sending: bool
    pieces_left: int

    def finish_piece(self) -> None:
        self.pieces_left -= 1
        if not self.pieces_left:
            self.future.set(None)


class MpiTransport(Transport):
    """A transport over MPI, on which no wait lasts longer than `timeout` seconds.

    It works on a private duplicate of `comm`, so that no message of the user's can match. With the
    C extension, host buffers for the other ranks of this host go through shared memory instead.
    """

    def __init__(self, comm: "MPI.Intracomm", timeout: float) -> None:
        self._mpi = load_mpi()
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self.timeout = timeout
        self.hosts, self.comm = [], comm
        self._endpoint, self.neighbors, self._single_copy = endpoint.NO_CONNECTION
        self._start_idle()
        self.comm = self.duplicate(comm)
        self._roll_call = RollCall(self.comm)
        mine = (socket.gethostname(), endpoint.is_possible())
        self.hosts, able = zip(*self.loop.run(share(self, mine, tuple[str, bool])), strict=True)
        if all(able):
            connection = self.loop.run(endpoint.connect(self, self.comm))
            self._endpoint, self.neighbors, self._single_copy = connection

    def _start_idle(self) -> None:
        self.loop = Loop(time.perf_counter, self._advance)
        self._requests: list[MPI.Request] = []
        self._transfers: list[_Transfer] = []
        self._unmatched: dict[int, tuple[_Ends, _Ends]] = defaultdict(lambda: (deque(), deque()))
        self._queued: list[tuple[_native.Transfer, _Transfer]] = []
        self._watched: list[tuple[Callable[[], bool], Future[None], Ranks]] = []
        self.waiting_since: float | None = None
        """The start of a wait that has grown long."""
        self._blamed: Ranks = tuple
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

    def split(self, color: int, key: int) -> "MPI.Intracomm":
        """`MPI_Comm_split`, which has no deadline, so all ranks must be known to have arrived."""
        with self._making_a_communicator():
            return cast("MPI.Intracomm", self.comm.Split(color, key))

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
            if self._endpoint and peer in self.neighbors and not on_gpu(piece):
                self._queued.append((self._endpoint.start(piece, peer, tag, sending), transfer))
            else:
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

    def probe(self, source: int | None, tag: int) -> list[int]:
        """Ranks whose messages are waiting for a receive. A `source` of None stands for any."""
        near, status = (
            self.neighbors if source is None else self.neighbors & {source},
            self._mpi.Status(),
        )
        found = [n for n in near if self._endpoint and self._endpoint.has_message(n, tag)]
        far = self.comm.Iprobe(self._mpi.ANY_SOURCE if source is None else source, tag, status)
        return [*found, status.source] if far else found

    def native(self) -> NativeView:
        return NativeView(self._endpoint, range(self.size), 0, self._single_copy)

    def when(self, condition: Callable[[], bool], awaited: Ranks = tuple) -> Future[None]:
        future: Future[None] = Future()
        self._watched.append((condition, future, awaited))
        return future

    def poll(self) -> bool:
        indices = self._mpi.Request.Testsome(self._requests) if self._requests else None
        finished = bool(indices)
        for index in sorted(indices or (), reverse=True):
            del self._requests[index]
            self._transfers.pop(index).finish_piece()
        queued, self._queued = self._queued, []
        for each in queued:
            if each[0].done():
                each[1].finish_piece()
                finished = True
            else:
                self._queued.append(each)
        if not self._watched:
            return finished
        met = [future for condition, future, _ in self._watched if condition()]
        for future in met:
            future.set(None)
        self._watched = [watch for watch in self._watched if not watch[1].done]
        return finished or bool(met)

    def _pending(self) -> list[_Transfer]:
        return [*self._transfers, *(transfer for _, transfer in self._queued)]

    def _unsent(self, withdraw: bool = False) -> set[int]:
        """The ranks that messages of the C extension's are still on their way to."""
        return self._endpoint.unsent(withdraw) if self._endpoint else set()

    async def flush(self) -> None:
        """Waits until all that was sent has left."""
        await wait_all([transfer.future for transfer in self._pending() if transfer.sending])
        if self._unsent():
            await self.when(lambda: not self._unsent(), self._unsent)

    def abandon(self) -> None:
        """Withdraws the receives still posted, which MPI would complain of when it ends."""
        for request, transfer in zip(self._requests, self._transfers, strict=True):
            if not transfer.sending:
                request.Cancel()
        for queued, transfer in self._queued:
            if not transfer.sending:
                queued.cancel()
        self._watched.clear()
        self.poll()

    def discard(self) -> Iterator["MPI.Status"]:
        """Starts to receive every message that is waiting in MPI, and yields its status."""
        status = self._mpi.Status()
        while message := self.comm.Improbe(status=status):
            self._requests.append(message.Irecv(bytearray(status.Get_count())))
            self._transfers.append(_Transfer(Future(), status.source, False, 1))
            yield status

    def close(self, *sharing: "MpiTransport") -> None:
        """Frees the MPI communicator. Call on every rank, with the other transports that use it.

        Messages that nobody received are discarded first. MPI would leave their senders waiting,
        and could deliver them to a later communicator that gets the same context.
        """
        last, sending, everyone = CLOSING.tag(), set(self.peers()), (self, *sharing)
        farewells = [self.comm.Isend(b"", peer, last) for peer in sending] + self._roll_call.sends
        for each in everyone:
            each.abandon()
            for queued, _ in each._queued:
                queued.cancel()

        def drained() -> bool:
            sending.difference_update(each.source for each in self.discard() if each.tag == last)
            for each in everyone:
                each.poll()
            busy = sending or self._unsent(withdraw=True) or any(t._pending() for t in everyone)
            return self._mpi.Request.Testall(farewells) and not busy

        self.wait(drained, lambda: sending)
        self.comm.Free()
        for each in everyone:
            each._endpoint, each.neighbors, each._single_copy = endpoint.NO_CONNECTION
            each._start_idle()  # Lets go of the buffers.

    def wait_for(self, ready: Callable[[], bool], awaited: Ranks) -> None:
        self.wait(ready, awaited)

    def _advance(self, until: float) -> None:
        if until == math.inf:
            self.wait(self.poll, self.suspects)
            return
        while not self.poll() and (left := until - time.perf_counter()) > 0:
            time.sleep(min(left, NAP_SECONDS))

    def awaited(self) -> set[int]:
        """The ranks that this one is waiting for."""
        sources = {transfer.peer for transfer in self._pending() if not transfer.sending}
        watched = {rank for *_, ranks in self._watched for rank in ranks()}
        peers = watched or sources or {transfer.peer for transfer in self._pending()}
        return peers - {self.rank} or peers

    def wait(self, finished: Callable[[], bool], awaited: Ranks) -> None:
        """Polls `finished`. If that takes too long, the error names the `awaited` ranks."""
        start, next_check = time.perf_counter(), _GRACE_SECONDS
        if self.meeting:
            awaited = partial(self._roll_call.absent, self.meeting, awaited)
        while not finished():
            waited = time.perf_counter() - start
            if waited > self.timeout:
                raise PeerTimeoutError(
                    f"rank {self.rank} waited {self.timeout:g} s for {self.names(awaited())}. "
                    "Look for what holds them up, or raise the timeout if they are only slow."
                )
            if waited > next_check:
                next_check += 1
                if (ranks := list(awaited())) and (gone := departures.among(self.comm, ranks)):
                    raise PeerTimeoutError(
                        f"rank {self.rank} is waiting for {self.names(gone)}, whose program has "
                        "ended. Every rank must make the same calls before it exits."
                    )
            if waited > YIELD_SECONDS:
                self.waiting_since, self._blamed = start, awaited
                if self.meeting:
                    self._roll_call.answer(self.meeting, everyone=waited > self.timeout / 2)
                time.sleep(NAP_SECONDS)
            elif waited > _SPIN_SECONDS:
                os.sched_yield()
            if waited > _SPIN_SECONDS and not self._requests:
                # The awaited rank may be stuck on a send of ours or the user's that needs MPI.
                self.comm.Iprobe(self.rank)
        self.waiting_since, self._blamed = None, tuple

    def call_the_roll(self) -> None:
        """Has a long wait on another thread find out now which ranks it is waiting for."""
        self._roll_call.urgent = self.meeting

    def holdup(self) -> str:
        """The ranks that a long wait on another thread is waiting for, in words."""
        ranks = list(self._blamed())
        return self.names(ranks) if ranks else "the other ranks"

    def names(self, ranks: Iterable[int]) -> str:
        hosts = self.hosts  # Unknown until the ranks have first met.
        names = [f"rank {n} on {hosts[n]}" if hosts else f"rank {n}" for n in sorted(ranks)]
        creating = "the other ranks to create the communicator"
        return ", ".join(names) or ("its GPU or its data" if self._watched else creating)
