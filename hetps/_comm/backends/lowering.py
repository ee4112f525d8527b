"""Turns a plan into a flat array of instructions, which native/executor.h runs.

It makes the choices that `executor` makes as it goes, but once and for all, so both send the same
messages and combine them in the same order. Values that have no place in x or out are kept in
*registers*, each of which holds a scratch buffer from its ACQUIRE to its RELEASE.
"""

from collections import Counter, defaultdict
from enum import IntEnum
from itertools import count, pairwise
from typing import NamedTuple

from hetps._comm.algorithms.plan import Plan, Step
from hetps._comm.algorithms.task import Task
from hetps._comm.backends.executor import last_uses, slice_width
from hetps._comm.transport.base import PIECE_BYTES

Opcode = IntEnum(
    "Opcode", "SEND RECEIVE COMBINE WAIT COPY WIDEN NARROW DIVIDE ACQUIRE RELEASE", start=0
)
"""As `Verb` in native/context.h."""

_IN_X, _IN_OUT = -1, -2


class _Place(NamedTuple):
    """Bytes in x, in out, or in the register that has the number `space`."""

    space: int = 0
    offset: int = 0

    def after(self, nbytes: int) -> "_Place":
        return _Place(self.space, self.offset + nbytes)


_NOWHERE = _Place()


def lower(plan: Plan, task: Task, slice_bytes: int, in_place: bool) -> list[int]:
    """The fields of a `Program` in native/executor.h."""
    lengths, width = task.cut_into(plan.chunks), slice_width(plan, task, slice_bytes)
    # The sizes change only around the slice in which some chunk ends.
    edges = sorted({0, *(n // width for n in lengths), *(-(-n // width) for n in lengths)})
    stretches: list[int] = []
    instructions: list[tuple[int, ...]] = []
    needs = [(0, 0, 0)]
    for first, stop in pairwise(edges):
        sizes = [min(width, max(0, length - first * width)) for length in lengths]
        lowered = _SliceLowering(plan, task, sizes, in_place)
        stretches += [stop, len(instructions), len(instructions) + len(lowered.instructions)]
        instructions += lowered.instructions
        needs.append((lowered.scratch_bytes, lowered.registers, lowered.sends))
    header = [width * task.dtype.itemsize, *map(max, zip(*needs, strict=True)), len(edges) - 1]
    return [*header, *stretches, *(number for each in instructions for number in each)]


class _SliceLowering:
    """The instructions for a slice in which the chunks have `sizes` elements."""

    def __init__(self, plan: Plan, task: Task, sizes: list[int], in_place: bool) -> None:
        self._task, self._sizes, self._itemsize = task, sizes, task.wire_dtype.itemsize
        self._widens = task.wire_dtype != task.dtype
        lengths, kind = task.cut_into(plan.chunks), task.collective
        inputs, self._homes = (
            {
                c: _Place(space, s.start * task.dtype.itemsize)
                for c, s in task.spans(held, lengths).items()
            }
            for space, held in ((_IN_X, kind.has), (_IN_OUT, kind.wants))
        )
        self._values = {c: self._homes.get(c, at) if in_place else at for c, at in inputs.items()}
        self._reading_home: defaultdict[int, list[int]] = defaultdict(list)
        self._uses: Counter[int] = Counter()
        """Of each register that is held, by values and by the step at hand."""
        self._awaited: set[int] = set()
        self.instructions: list[tuple[int, ...]] = []
        self.scratch_bytes = self.registers = self.sends = 0
        self._lower(plan)

    def _lower(self, plan: Plan) -> None:
        changed = {c for step in plan.steps if step.verb != "send" for c in step.chunks}
        kept = [chunk for chunk in self._homes if chunk not in changed and not self._task.reduction]
        for step, spent in zip(plan.steps, last_uses(plan), strict=True):
            if step.verb == "send":
                self._send(step)
            else:
                while kept:  # While the first messages are on their way.
                    self._finish(kept.pop())
                self._receive(step)
            for chunk in spent:
                if chunk not in self._homes:
                    self._release(self._values.pop(chunk))
        while kept:
            self._finish(kept.pop())
        self._wait(range(self.sends))
        for chunk in self._homes:
            self._finish(chunk)

    def _emit(
        self,
        opcode: Opcode,
        number: int = 0,
        amount: int = 0,
        to: _Place = _NOWHERE,
        a: _Place = _NOWHERE,
        b: _Place = _NOWHERE,
    ) -> None:
        self.instructions.append((opcode, number, amount, *to, *a, *b))

    def _nbytes(self, *chunks: int) -> int:
        return sum(self._sizes[chunk] for chunk in chunks) * self._itemsize

    def _acquire(self, nbytes: int) -> _Place:
        place = _Place(next(number for number in count() if number not in self._uses))
        self.registers = max(self.registers, place.space + 1)
        self.scratch_bytes = max(self.scratch_bytes, nbytes)
        self._emit(Opcode.ACQUIRE, to=place)
        return self._hold(place)

    def _hold(self, place: _Place) -> _Place:
        if place.space >= 0:
            self._uses[place.space] += 1
        return place

    def _release(self, place: _Place) -> None:
        if place.space >= 0:
            self._uses[place.space] -= 1
            if not self._uses[place.space]:
                del self._uses[place.space]
                self._emit(Opcode.RELEASE, to=place)

    def _assign(self, chunk: int, place: _Place) -> None:
        old, self._values[chunk] = self._values.get(chunk), self._hold(place)
        if old:
            self._release(old)

    def _wait(self, sends: "range | list[int]") -> None:
        for send in sends:
            if send not in self._awaited:
                self._awaited.add(send)
                self._emit(Opcode.WAIT, send)

    def _gathered(self, *chunks: int) -> _Place:
        """The chunks' values side by side, in the dtype of the messages. Release it after use."""
        narrow = [self._widens and self._values[chunk].space < 0 for chunk in chunks]
        if narrow == [False]:
            return self._hold(self._values[chunks[0]])
        start = to = self._acquire(self._nbytes(*chunks))
        for chunk, widen in zip(chunks, narrow, strict=True):
            amount = self._sizes[chunk] if widen else self._nbytes(chunk)
            self._emit(Opcode.WIDEN if widen else Opcode.COPY, 0, amount, to, self._values[chunk])
            to = to.after(self._nbytes(chunk))
        return start

    def _send(self, step: Step) -> None:
        message = self._gathered(*step.chunks)
        for skipped, nbytes in _pieces(self._nbytes(*step.chunks)):
            self._emit(Opcode.SEND, step.peer, nbytes, a=message.after(skipped))
            if message.space == _IN_OUT:
                self._reading_home[step.chunks[0]].append(self.sends)
            self.sends += 1
        self._release(message)

    def _free_home(self, chunk: int) -> _Place | None:
        return None if self._widens or self._reading_home[chunk] else self._homes.get(chunk)

    def _receive(self, step: Step) -> None:
        first, *others = step.chunks
        if step.verb == "receive" and not others:
            self._wait(self._reading_home.pop(first, []))
        home = None if others else self._free_home(first)
        fits = home and (step.verb == "receive" or home != self._values[first])
        buffer = home if home and fits else self._acquire(self._nbytes(*step.chunks))
        for skipped, nbytes in _pieces(self._nbytes(*step.chunks)):
            self._emit(Opcode.RECEIVE, step.peer, nbytes, to=buffer.after(skipped))
        theirs = buffer
        for chunk in step.chunks:
            result = theirs
            if step.verb == "reduce":
                ours, result = self._gathered(chunk), self._free_home(chunk) or theirs
                a, b = (theirs, ours) if step.peer < self._task.team.rank else (ours, theirs)
                self._emit(Opcode.COMBINE, 0, self._nbytes(chunk), result, a, b)
                self._release(ours)
            self._assign(chunk, result)
            theirs = theirs.after(self._nbytes(chunk))
        self._release(buffer)

    def _finish(self, chunk: int) -> None:
        """Puts a chunk's final value in its home."""
        home, reduction = self._homes[chunk], self._task.reduction
        total = value = self._gathered(chunk)
        if value != home and not self._widens:
            self._emit(Opcode.COPY, 0, self._nbytes(chunk), total := home, value)
        if reduction and reduction.op == "mean":
            self._emit(Opcode.DIVIDE, self._task.contributors, self._nbytes(chunk), total)
        if self._widens:
            self._emit(Opcode.NARROW, 0, self._sizes[chunk], home, total)
        self._release(value)
        self._assign(chunk, home)


def _pieces(nbytes: int) -> list[tuple[int, int]]:
    """The offset and the length of each piece of a message, as a transport cuts it."""
    return [(at, min(PIECE_BYTES, nbytes - at)) for at in range(0, nbytes or 1, PIECE_BYTES)]
