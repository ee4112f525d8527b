"""A socket from each rank to the *supervisor*, the `hetps` process that started the launcher.

When a rank is killed, the launcher kills the rest at once, and none is left to say which it was.
But its socket is the first to close without a last message.
"""

import fcntl
import os
import secrets
import selectors
import signal
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

VARIABLE = "HETPS_SUPERVISOR"

RankState = Literal["starting", "training", "failed", "ended"]
"""A rank that has "failed" has said why and ends the job. One that has "ended" gives its status."""

_HIGH_DESCRIPTOR = 1000

_connection: socket.socket | None = None


def connect(name: str) -> None:
    """Connects this rank. It does nothing unless the supervisor is on this host."""
    global _connection
    if address := os.environ.get(VARIABLE):
        with suppress(OSError):
            # Linux closes a dead process's highest descriptors first. This one must go before the
            # launcher's own, or another rank may be killed in the meantime, and get the blame.
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as low:
                high = fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
            connection = socket.socket(fileno=high)
            os.register_at_fork(after_in_child=connection.close)
            connection.connect(f"\0{address}")
            _connection = connection
        tell("starting", name)


def tell(state: RankState, name: str = "") -> None:
    """Reports this rank's state, with its name or, if it has ended, its exit status."""
    if _connection:
        with suppress(OSError):
            _connection.send(f"{state} {name}".encode(), socket.MSG_NOSIGNAL)


@dataclass
class _SupervisedRank:
    """What the supervisor knows of one rank."""

    process: int
    name: str = "a rank"
    ended: bool = False


class Supervisor:
    """The supervisor's end of the sockets, which records how the ranks start and end.

    Its address is in Linux's abstract namespace, so there is no file to leave behind.
    """

    def __init__(self, ranks: int) -> None:
        self.address, self._unconnected = f"hetps-{secrets.token_hex(16)}", ranks
        self._selector = selectors.DefaultSelector()
        self.training = False
        self.statuses: list[int] = []
        """Of the ranks that have ended in order."""
        self.first_to_go: Literal["failed", "ended", "killed"] | None = None
        """What the first rank did that did not succeed."""
        self.victim: str | None = None
        """The rank that was killed first. It is known only if every rank is on this host."""
        with suppress(OSError):  # Only Linux has such addresses.
            listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            listener.bind(f"\0{self.address}")
            listener.listen(ranks)
            self._selector.register(listener, selectors.EVENT_READ)

    def listen(self, seconds: float) -> bool:
        """Reads what arrives within `seconds`, and returns whether anything did."""
        events = self._selector.select(seconds)
        for key, _ in events:  # In the order in which they happened.
            assert isinstance(key.fileobj, socket.socket)
            self._read(key.fileobj, key.data) if key.data else self._accept(key.fileobj)
        return bool(events)

    def _accept(self, listener: socket.socket) -> None:
        connection, _ = listener.accept()
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        process, user, _ = struct.unpack("iII", credentials)
        if user == os.geteuid():
            self._selector.register(connection, selectors.EVENT_READ, _SupervisedRank(process))
            self._unconnected -= 1
        else:
            connection.close()

    def _read(self, connection: socket.socket, rank: _SupervisedRank) -> None:
        state, _, name = connection.recv(4096).decode(errors="replace").partition(" ")
        if state == "ended":
            rank.ended = True
            self.statuses.append(int(name))
        elif name:
            rank.name = name
        self.training |= state == "training"
        if not state:
            self._selector.unregister(connection)
            connection.close()
        succeeded = rank.ended and not any(self.statuses)
        if self.first_to_go or succeeded or state in ("starting", "training"):
            return
        self.first_to_go = "failed" if state == "failed" else "ended" if state else "killed"
        if not state and not self._unconnected:
            self.victim = f"{rank.name}, process {rank.process},"

    def _living(self) -> Iterator[_SupervisedRank]:
        return (key.data for key in self._selector.get_map().values() if key.data)

    def close(self) -> None:
        """Kills the ranks that their launcher has left."""
        while self.listen(0):
            pass
        for rank in self._living():
            with suppress(OSError):
                os.kill(rank.process, signal.SIGKILL)
        for _ in range(50):
            if any(self._living()):
                self.listen(0.1)
        for key in list(self._selector.get_map().values()):
            assert isinstance(key.fileobj, socket.socket)
            key.fileobj.close()
        self._selector.close()
