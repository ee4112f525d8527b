"""Writes and reads trace.json: every rank's timeline in the Chrome trace format.

There is one event per line, so a long run's trace need not be held in memory.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

FILE_NAME = "trace.json"
FORMAT = 1

WAIT_FOR_WEIGHTS = "wait for weights"
WAIT_FOR_PIPELINE = "wait for pipeline"
WAIT_FOR_DATA = "wait for data"
EVALUATION = "evaluation"
CHECKPOINT = "checkpoint"
SERVE = "serve"
MEMORY = "memory"


class Details(msgspec.Struct, omit_defaults=True):
    """An event's `args`: a span's minibatch, a rank's role, or a memory reading."""

    minibatch: int | None = None
    name: str | None = None
    bytes: int | None = None


class Event(msgspec.Struct):
    """A trace event. `pid` is the rank, and `ph` is "X" (span), "C" (counter) or "M" (name)."""

    name: str
    ph: str
    pid: int
    tid: int
    ts: float
    """Microseconds since training began. `dur` is in microseconds too."""
    dur: float
    args: Details


def span(rank: int, name: str, start: float, end: float, minibatch: int | None = None) -> bytes:
    """The line for an activity from `start` to `end`, which are in seconds."""
    microseconds = round(start * 1e6, 1), round((end - start) * 1e6, 1)
    return _line(Event(name, "X", rank, 0, *microseconds, Details(minibatch)))


def memory(rank: int, seconds: float, nbytes: int) -> bytes:
    """The line for one reading of a rank's memory."""
    return _line(Event(MEMORY, "C", rank, 0, round(seconds * 1e6, 1), 0, Details(bytes=nbytes)))


def naming(roles: Sequence[str]) -> bytes:
    """The lines that give each rank the name of its role."""
    events = (Event("process_name", "M", n, 0, 0, 0, Details(name=r)) for n, r in enumerate(roles))
    return b"".join(map(_line, events))


def _line(event: Event) -> bytes:
    return b",\n" + msgspec.json.encode(event)


def opening(roles: Sequence[str]) -> bytes:
    """The start of the file. `CLOSING` is its end."""
    return b'{"format":%d,"displayTimeUnit":"ms","traceEvents":[' % FORMAT + naming(roles)[1:]


CLOSING = b"\n]}\n"


def read(folder: Path) -> Iterator[tuple[str, Event]]:
    """Yields each event with the role that its rank had at the time."""
    decoder, roles = msgspec.json.Decoder(Event), {}
    with (folder / FILE_NAME).open("rb") as lines:
        for line in lines:
            if line.startswith(b'{"name"'):
                event = decoder.decode(line.rstrip(b",\r\n"))
                if event.ph == "M":
                    roles[event.pid] = event.args.name or ""
                yield roles[event.pid], event
