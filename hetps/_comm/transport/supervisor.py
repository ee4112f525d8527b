"""A socket from each rank to the `hetps` that started its launcher.

When a rank is killed, the launcher kills the rest at once, and none is left to say which it was.
But its socket is the first to close without a word.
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

VARIABLE = "HETPS_LIFELINE"

Word = Literal["starting", "training", "failed", "ended"]
"""A rank that has "failed" has said why and ends the job. One that has "ended" gives its status."""

_HIGH_DESCRIPTOR = 1000

_line: socket.socket | None = None


def connect(name: str) -> None:
    """On a rank. It does nothing unless the supervisor is on this host."""
    global _line
    if address := os.environ.get(VARIABLE):
        with suppress(OSError):
            # Linux closes a dead process's highest descriptors first. This one must go before the
            # launcher's own, or another rank may be killed in the meantime, and get the blame.
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as low:
                line = socket.socket(
                    fileno=fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
                )
            os.register_at_fork(after_in_child=line.close)
            line.connect(f"\0{address}")
            _line = line
        tell("starting", name)


def is_supervised() -> bool:
    return VARIABLE in os.environ


def tell(word: Word, name: str = "") -> None:
    if _line:
        with suppress(OSError):
            _line.send(f"{word} {name}".encode(), socket.MSG_NOSIGNAL)


@dataclass
class _SupervisedRank:
    process: int
    name: str = "a rank"
    ended: bool = False


class Supervisor:
    """The supervisor's end. The address is abstract, so there is no file to leave behind."""

    def __init__(self, ranks: int) -> None:
        self.address, self._unheard = f"hetps-{secrets.token_hex(16)}", ranks
        self._selector = selectors.DefaultSelector()
        self.training = False
        self.statuses: list[int] = []
        """Of the ranks that have ended in order."""
        self.first_to_go: Literal["failed", "ended", "killed"] | None = None
        """What the first rank did that did not succeed."""
        self.victim: str | None = None
        """Known only if every rank is on this host."""
        with suppress(OSError):  # Only Linux has such addresses.
            door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            door.bind(f"\0{self.address}")
            door.listen(ranks)
            self._selector.register(door, selectors.EVENT_READ)

    def listen(self, seconds: float) -> bool:
        """Whether there was anything to hear."""
        events = self._selector.select(seconds)
        for key, _ in events:  # In the order in which they happened.
            assert isinstance(key.fileobj, socket.socket)
            self._hear(key.fileobj, key.data) if key.data else self._admit(key.fileobj)
        return bool(events)

    def _admit(self, door: socket.socket) -> None:
        line, _ = door.accept()
        credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        process, user, _ = struct.unpack("iII", credentials)
        if user == os.geteuid():
            self._selector.register(line, selectors.EVENT_READ, _SupervisedRank(process))
            self._unheard -= 1
        else:
            line.close()

    def _hear(self, line: socket.socket, rank: _SupervisedRank) -> None:
        word, _, name = line.recv(4096).decode(errors="replace").partition(" ")
        if word == "ended":
            rank.ended = True
            self.statuses.append(int(name))
        elif name:
            rank.name = name
        self.training |= word == "training"
        if not word:
            self._selector.unregister(line)
            line.close()
        if (
            self.first_to_go
            or word in ("starting", "training")
            or (rank.ended and not any(self.statuses))
        ):
            return
        self.first_to_go = "failed" if word == "failed" else "ended" if word else "killed"
        if not word and not self._unheard:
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
