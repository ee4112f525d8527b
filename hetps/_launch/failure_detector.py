"""Tells a dead rank from a slow one, by heartbeats that a thread sends whatever its rank is doing.

Rank 0 listens to all, and all listen to rank 0.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec

from hetps._comm.transport.mpi import MpiTransport
from hetps._comm.transport.world import abort, allows_threads, load_mpi
from hetps._core.errors import HetpsError, listed, warn

_MOST_BEAT_SECONDS, _MOST_WARNING_SECONDS = 5.0, 60.0
_ABORT_SECONDS = 2.0  # For rank 1 to end the job before the rest repeat its message.
_MOST_LINES = 12


class Heartbeat(NamedTuple):
    """The message in which a rank says that it is alive, and what it is doing."""

    activity: str = "starting"
    waited: float = 0.0
    """The seconds of the wait that it is in; 0 if it is busy."""
    last: bool = False


class FailureDetector:
    """Decides from heartbeats whether a rank has died or the job has stalled.

    A rank counts as dead when it has been silent for most of `timeout`. The job has stalled when
    some rank is waiting, and no rank's activity has changed for `stall_timeout`. The detector does
    no I/O: a thread feeds it heartbeats and elapsed time, and acts on what it returns.
    """

    def __init__(
        self, rank: int, size: int, name: Callable[[int], str], timeout: float, stall_timeout: float
    ) -> None:
        self._rank, self._name, self._stall_timeout = rank, name, stall_timeout
        self.peers = range(1) if rank else range(1, size)
        self.interval = min(timeout / 20, _MOST_BEAT_SECONDS)
        # A rank that is cut off hears nothing either, so rank 0 gets to speak first.
        self._patience = timeout * (0.9 if rank else 0.75) + _ABORT_SECONDS * (rank > 1)
        self._first_warning = self._next_warning = min(timeout / 2, _MOST_WARNING_SECONDS)
        self._beats = dict.fromkeys(self.peers, Heartbeat())
        self._unchanged = 0.0
        """The seconds since any rank's activity last changed."""
        self.silence = dict.fromkeys(self.peers, 0.0)
        """In seconds, for each peer that has not sent its last heartbeat."""

    def hear(self, rank: int, beat: Heartbeat) -> None:
        if beat.activity != self._beats.get(rank, Heartbeat()).activity:
            self._unchanged = 0.0
        self._beats[rank] = beat
        if beat.last:
            self.silence.pop(rank, None)
        elif rank != self._rank:
            self.silence[rank] = 0.0

    def let_pass(self, seconds: float) -> None:
        # A longer gap is this rank's own absence, as when a scheduler suspends the whole job.
        seconds = min(seconds, 2 * self.interval)
        self._unchanged += seconds
        for rank in self.silence:
            self.silence[rank] += seconds

    def verdict(self) -> str | None:
        """Why the job must end, or None if it may go on."""
        if max(self.silence.values(), default=0) > self._patience:
            dead = [rank for rank, quiet in self.silence.items() if quiet > self._patience / 2]
            return (
                f"{self._names(dead)} gave no sign of life for {self._patience:g} s: frozen, or "
                "cut off from the network. Check the host, and go on with --resume; train.timeout "
                f"sets this limit.{self._account('was last', dead)}"
            )
        if not self._rank and self._stall() > self._stall_timeout:
            return (
                f"{self._culprits()} for {self._stall():.0f} s, and may be stuck. If that is to be "
                f"expected, raise train.stall_timeout.{self._account('is', self._busy())}"
            )
        return None

    def warning(self) -> str | None:
        """A warning of a stall, if one is due. Each comes after twice the time of the last."""
        stall = self._stall()
        if stall < self._first_warning:
            self._next_warning = self._first_warning
        doubtful = max(self.silence.values(), default=0) > 4 * self.interval
        if self._rank or doubtful or stall < self._next_warning:
            return None
        self._next_warning = 2 * stall
        activities = dict.fromkeys(self._beats[n].activity for n in self._busy() or self._beats)
        return f"{self._culprits()} for {stall:.0f} s; alive, and {'; '.join(activities)}"

    def _stall(self) -> float:
        return min(self._unchanged, max(beat.waited for beat in self._beats.values()))

    def _busy(self) -> list[int]:
        return sorted(rank for rank, beat in self._beats.items() if not beat.waited)

    def _culprits(self) -> str:
        busy = self._busy()
        return f"{self._names(busy)} kept the others waiting" if busy else "all ranks have waited"

    def _names(self, ranks: Iterable[int]) -> str:
        return listed([*map(self._name, ranks)])

    def _account(self, verb: str, suspects: list[int]) -> str:
        lines = [f"{self._name(n)} {verb} {self._beats[n].activity}" for n in suspects]
        alike = defaultdict(list)
        for rank in sorted(self._beats.keys() - set(suspects)):
            alike[self._beats[rank].activity].append(rank)
        lines += [f"{self._names(ranks)}: {activity}" for activity, ranks in alike.items()]
        return "".join(f"\n  {line}" for line in lines[:_MOST_LINES])


@contextmanager
def watching(
    transport: MpiTransport, detector: FailureDetector, activity: Callable[[], str]
) -> Iterator[bool]:
    """Enter on every rank. Yields whether there are heartbeats, which need MPI to allow threads."""
    if not allows_threads():
        yield False
        return
    thread = _HeartbeatThread(transport, detector, activity)
    thread.start()
    try:
        yield True
    except HetpsError:  # All ranks have it. Any other exception is about to abort the job.
        thread.stop()
        raise
    thread.stop()


class _HeartbeatThread(threading.Thread):
    """Sends and receives heartbeats on an MPI communicator of its own, and acts on the detector."""

    def __init__(
        self, transport: MpiTransport, detector: FailureDetector, activity: Callable[[], str]
    ) -> None:
        super().__init__(name="hetps heartbeat", daemon=True)
        self._transport, self._detector, self._activity = transport, detector, activity
        self._comm, self._mpi = transport.duplicate(transport.comm), load_mpi()
        self._sends: list[Any] = []
        self._leaving = threading.Event()

    def stop(self) -> None:
        self._leaving.set()
        self.join()
        self._comm.Free()

    def run(self) -> None:
        detector, then, left = self._detector, time.perf_counter(), False
        while not left or detector.silence or self._sends:
            if left:
                time.sleep(2e-3)
            else:
                left = self._leaving.wait(detector.interval)
                self._beat(last=left)
            detector.let_pass(-then + (then := time.perf_counter()))
            self._listen()
            if verdict := detector.verdict():
                abort(verdict)
            if warning := detector.warning():
                warn(warning)

    def _beat(self, last: bool) -> None:
        since = self._transport.waiting_since
        beat = Heartbeat(self._activity(), time.perf_counter() - since if since else 0.0, last)
        self._detector.hear(self._transport.rank, beat)
        encoded = msgspec.msgpack.encode(beat)
        self._sends += [self._comm.Isend(encoded, peer) for peer in self._detector.peers]

    def _listen(self) -> None:
        self._sends = [send for send in self._sends if not send.Test()]
        status = self._mpi.Status()
        # Some MPIs move messages only after they have looked, so one miss proves nothing.
        while any(self._comm.Iprobe(status=status) for _ in range(3)):
            self._comm.Recv(encoded := bytearray(status.Get_count()), status.source)
            self._detector.hear(status.source, msgspec.msgpack.decode(encoded, type=Heartbeat))
