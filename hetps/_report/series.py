"""Reduces a run's files to the points that are drawn, without loading the files whole."""

import csv
import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from hetps._formats import trace
from hetps._sync import record
from hetps._sync.staleness import lacking
from hetps._train import metrics

_POINTS = 400
_TIMELINE_EVENTS = 20_000
_MOST_RANKS = (24, 8)  # Of the first, and of the last, among which are the servers.
_MOST_WORKERS = 32

Points = list[tuple[float, float]]


@dataclass
class Curves:
    """Losses, and test accuracy in percent, against seconds of training."""

    loss: Points = field(default_factory=list)
    test_loss: Points = field(default_factory=list)
    test_accuracy: Points = field(default_factory=list)


def curves(folder: Path, rounds: int) -> Curves:
    """Reads metrics.csv, and averages the training loss down to a few hundred points."""
    result, stride, losses = Curves(), -(-rounds // _POINTS), []
    with (folder / metrics.FILE_NAME).open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            seconds, round_ = float(row["seconds"]), int(row["round"])
            if row["loss"]:
                losses.append(float(row["loss"]))
            if losses and (round_ % stride == 0 or round_ == rounds):
                result.loss.append((seconds, sum(losses) / len(losses)))
                losses.clear()
            if row["test_loss"]:
                result.test_loss.append((seconds, float(row["test_loss"])))
            if row["test_accuracy"]:
                result.test_accuracy.append((seconds, 100 * float(row["test_accuracy"])))
    return result


def staleness(folder: Path, rounds: int) -> tuple[dict[int, Points], dict[int, Points]]:
    """Each worker's worst local and global staleness in each stretch of minibatches."""
    stride = -(-rounds // _POINTS)
    worst: list[defaultdict[int, dict[float, float]]] = [defaultdict(dict), defaultdict(dict)]
    for use in record.read(folder):
        if isinstance(use, record.Use) and use.during == "forward" and use.worker < _MOST_WORKERS:
            stretch = (use.minibatch - 1) // stride * stride + 1
            for kind, lag in zip(worst, lacking(use.minibatch, use.worker, use.sees), strict=True):
                kind[use.worker][stretch] = max(lag, kind[use.worker].get(stretch, 0))
    own, others = ({w: sorted(lags.items()) for w, lags in sorted(kind.items())} for kind in worst)
    return own, others


@dataclass
class Timeline:
    """What the plots need of trace.json: totals for the run, and the events in one window."""

    roles: list[str]
    seconds: list[defaultdict[str, float]]
    """Per rank, the time spent on each kind of event over the whole run."""
    window: tuple[float, float]
    """The start and end of the window, in microseconds."""
    events: list[trace.Event]
    memory: list[tuple[int, str, Points]]
    """For each rank whose memory was measured: the rank, its role, and MiB against seconds."""


def timeline(folder: Path, minibatches: range) -> Timeline:
    """Reads trace.json. The window is the time in which worker 0 ran `minibatches`.

    Rows are roles, not ranks, since a resumed run may have given its ranks other roles.
    """
    start, stop = math.inf, 0.0
    seconds: dict[str, defaultdict[str, float]] = {}
    recent: defaultdict[str, deque[trace.Event]] = defaultdict(lambda: deque(maxlen=_POINTS))
    memory: defaultdict[str, Points] = defaultdict(list)
    ranks: dict[str, int] = {}
    for role, event in trace.read(folder):
        if event.ph == "M":
            seconds.setdefault(role, defaultdict(float))
            ranks[role] = event.pid
            continue
        if event.ph == "C":
            memory[role].append((event.ts / 1e6, (event.args.bytes or 0) / 2**20))
            continue
        # An update after an all-reduce may lie within a wait, and is then written before it.
        earlier, within = recent[role], 0.0
        while earlier and earlier[-1].ts >= event.ts:
            within += earlier.pop().dur
        earlier.append(event)
        seconds[role][event.name] += max(0, event.dur - within) / 1e6
        if event.pid == 0 and (event.args.minibatch or 0) in minibatches:
            start, stop = min(start, event.ts), max(stop, event.ts + event.dur)
    roles = sorted(seconds, key=lambda role: role.startswith("server"))
    del roles[_MOST_RANKS[0] : max(0, len(roles) - _MOST_RANKS[1])]
    rows = {role: row for row, role in enumerate(roles)}
    shown = (
        replace(event, pid=rows[role])
        for role, event in trace.read(folder)
        if event.dur and event.ts < stop and event.ts + event.dur > start and role in rows
    )
    return Timeline(
        roles,
        [seconds[role] for role in roles],
        (start, stop) if start < stop else (0, 1),
        list(islice(shown, _TIMELINE_EVENTS)),
        [(ranks[role], role, memory[role]) for role in roles if role in memory],
    )
