"""Describes one rank's call to a collective, and checks that the ranks' calls fit together.

A call opens with a 64-bit digest of its arguments. Equal digests mean that every rank made the
same call. Otherwise the ranks exchange the calls themselves, which may still fit together: a rank
may have passed None, or another length.
"""

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import NamedTuple

from hetps._comm.algorithms.collective import COLLECTIVES, Distribution, Team
from hetps._comm.algorithms.reductions import reduction
from hetps._comm.algorithms.task import Task
from hetps._core.devices import dtype_named
from hetps._core.errors import HetpsError, MismatchError
from hetps._core.ranges import split_evenly

Shape = tuple[int, ...]
Axes = tuple[int, int]
"""The `split_axis` and the `concat_axis` of an all-to-all."""

_MULTIPLIER = 0x9E3779B97F4A7C15
_RANKS_LISTED = 8


class Container(IntEnum):
    """What a user's values came in, and so what they go back in."""

    ARRAY = 0
    TENSOR = 1
    NUMBER = 2


class ArraySpec(NamedTuple):
    """The dtype and shape of an array, and whether it is on a GPU."""

    dtype: str
    shape: Shape
    gpu: bool = False

    def __str__(self) -> str:
        return f"{self.dtype} with shape {self.shape}" + " on a GPU" * self.gpu


class Call(NamedTuple):
    """The arguments that one rank passed, with an `ArraySpec` in place of each array."""

    name: str
    """A collective's name; for any other call, its full description."""
    op: str | None = None
    root: int = 0
    algorithm: str = "auto"
    axes: Axes = (0, 0)
    x: ArraySpec | None = None
    out: ArraySpec | None = None
    counts: Shape | None = None
    """How many rows go to each rank, if not as many as `numpy.array_split` gives it."""
    container: Container = Container.ARRAY
    problem: str | None = None
    """What is wrong with the arguments, whatever the other ranks passed."""

    def __str__(self) -> str:
        if self.problem:
            return f"{self.name} with bad arguments: {self.problem}"
        if not (collective := COLLECTIVES.get(self.name)):
            return self.name
        settings = [f"op={self.op!r}"] * collective.reduces
        settings += [f"root={self.root}"] * collective.rooted
        if collective.has is Distribution.ROW:
            settings.append(f"split_axis={self.axes[0]}, concat_axis={self.axes[1]}")
        settings += [f"counts={list(self.counts)}"] if self.counts else []
        return f"{self.name}({', '.join([*settings, f'algorithm={self.algorithm!r}'])}) of {self.x}"


def seed(call: Call) -> int:
    """A hash of all of a call but its root and its shape, which `digest` then mixes in."""
    array = call.x and call.x._replace(shape=())
    facts = (call.name, call.op, call.algorithm, call.axes, call.counts, array)
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest())


@functools.lru_cache(maxsize=1024)
def digest(call: Call) -> int:
    """A 64-bit hash of a call. native/shortcut.h computes the same from the seed."""
    mixed = seed(call)
    for number in (call.root, *(call.x.shape if call.x else ())):
        mixed = (mixed + number + 1) * _MULTIPLIER % 2**64
        mixed ^= mixed >> 32
    return mixed


class Agreement(NamedTuple):
    """The outcome of calls that fit together: the task to run, and this rank's result."""

    task: Task
    result: ArraySpec | None
    """None if this rank gets nothing."""


def guess(call: Call, ranks: int) -> Call | None:
    """The call that all ranks made, if their arrays are alike. None if this one cannot tell."""
    x = call.x or call.out
    if call.problem or x is None:
        return None
    if call.x is None and call.name == "scatter":
        if not x.shape:
            return None
        x = x._replace(shape=_resized(x.shape, 0, sum(call.counts or [x.shape[0] * ranks])))
    return call._replace(x=x, out=None, container=Container.ARRAY)


@functools.lru_cache(maxsize=1024)
def agree_on(call: Call, team: Team) -> Agreement:
    """The agreement if every rank makes `call`."""
    return agree([call] * team.size, team)


def agree(calls: Sequence[Call], team: Team) -> Agreement:
    """Combines the calls of all ranks. Every rank raises the same error if they do not fit."""
    first = calls[team.root]
    if len({call.problem for call in calls}) == 1 and first.problem:
        raise HetpsError(first.problem)
    if first.x is None or any(not _fits(call, first) for call in calls):
        raise mismatch(calls)
    collective, dtype = COLLECTIVES[first.name], dtype_named(first.x.dtype)
    lengths, results = _geometry(calls, first, [(call.x or first.x).shape for call in calls])
    for rank, (call, shape) in enumerate(zip(calls, results, strict=True)):
        if call.out and shape is not None and call.out != first.x._replace(shape=shape):
            raise HetpsError(
                f"on rank {rank}, out is {call.out}, but the result is "
                f"{first.x._replace(shape=shape)}; pass an out like the result, or none"
            )
    how = reduction(first.op, dtype) if first.op else None
    mine = results[team.rank]
    result = None if mine is None else first.x._replace(shape=mine)
    return Agreement(Task(collective, team, dtype, tuple(lengths), how, first.x.gpu), result)


def _fits(call: Call, first: Call) -> bool:
    if call.problem or call[:4] != first[:4] or not first.x:
        return False
    has = COLLECTIVES[call.name].has
    optional = call.counts is None and has is Distribution.ALL_ON_ROOT
    if call.counts != first.counts and not (optional or has is Distribution.ROW):
        return False
    if call.x is None:
        return True
    # Lengths may differ along the axis on which the ranks' arrays are joined.
    joined = call.axes[1] if has in (Distribution.OWN, Distribution.ROW) else None
    ours, theirs = (
        [n for axis, n in enumerate(x.shape) if axis != joined] for x in (call.x, first.x)
    )
    alike = (call.x.dtype, call.x.gpu, call.axes) == (first.x.dtype, first.x.gpu, first.axes)
    return alike and ours == theirs


def _geometry(
    calls: Sequence[Call], call: Call, shapes: list[Shape]
) -> tuple[list[int], list[Shape | None]]:
    """The length of each chunk, and the shape of each rank's result. `call` is the root's."""
    collective, ranks, (split, joined) = COLLECTIVES[call.name], len(shapes), call.axes
    if collective.has is Distribution.ROW:
        pieces = [_split(shape, split, ranks, calls[n].counts) for n, shape in enumerate(shapes)]
        if len({tuple(_resized(piece, joined, 0) for piece in row) for row in pieces}) > 1:
            raise mismatch(calls)
        chunks = [piece for row in pieces for piece in row]
        results = [_join(column, joined) for column in zip(*pieces, strict=True)]
    elif collective.has is Distribution.OWN:
        chunks, results = shapes, [_join(shapes, 0)] * ranks
    elif collective.wants is Distribution.OWN:
        chunks = results = _split(shapes[0], 0, ranks, call.counts)
    else:
        chunks, results = shapes[:1], shapes
    teams = (Team(rank, ranks, call.root, ()) for rank in range(ranks))
    wanted = [results[team.rank] if collective.wants.of(team, 1) else None for team in teams]
    return [math.prod(shape) for shape in chunks], wanted


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def cuts(rows: int, pieces: int, counts: Shape | None) -> list[slice]:
    """The rows of each rank's piece."""
    if counts is None:
        return split_evenly(rows, pieces)
    return [slice(*edges) for edges in pairwise(accumulate(counts, initial=0))]


def _split(shape: Shape, axis: int, pieces: int, counts: Shape | None) -> list[Shape]:
    return [_resized(shape, axis, s.stop - s.start) for s in cuts(shape[axis], pieces, counts)]


def _join(shapes: Sequence[Shape], axis: int) -> Shape:
    return _resized(shapes[0], axis, sum(shape[axis] for shape in shapes))


def mismatch(calls: Sequence[Call]) -> MismatchError:
    """The error that lists which ranks made which call."""
    callers = defaultdict(list)
    for rank, call in enumerate(calls):
        callers[str(call)].append(str(rank))
    lines = ["the ranks disagree; every rank must make the same call:"]
    for words, ranks in callers.items():
        more = f" and {len(ranks) - _RANKS_LISTED} more" if len(ranks) > _RANKS_LISTED else ""
        noun = "rank" if len(ranks) == 1 else "ranks"
        lines.append(f"  {noun} {', '.join(ranks[:_RANKS_LISTED])}{more}: {words}")
    if len({call.x.gpu for call in calls if call.x}) > 1:
        lines.append("Put every rank's array on a GPU, or every rank's on the host.")
    return MismatchError("\n".join(lines))
