"""Carries one collective call from the user's arguments to its result."""

from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import Any, NoReturn, TypeVar

import msgspec
import numpy as np

from hetps._collectives import choice, library, registry, slices
from hetps._collectives.call import Agreement, Call, Form, agree, agree_on, digest, guess, mismatch
from hetps._collectives.collective import KINDS, Team
from hetps._collectives.executor import execute
from hetps._collectives.operands import Operands, describe, like
from hetps._collectives.plan import Plan
from hetps._collectives.shared import best_medium
from hetps._collectives.task import Task
from hetps._devices import Array, as_tensor
from hetps._errors import HetpsError, PeerTimeoutError
from hetps._transport.channel import share, together
from hetps._transport.mpi import MpiTransport

T = TypeVar("T")

# No call has these digests. The first says that a rank cannot tell what the others are doing.
_UNSURE, _SETTLED = 0, 1
_NOTE_BYTES = 240


class Engine:
    def __init__(self, transport: MpiTransport) -> None:
        self.transport = transport
        self.medium = transport.loop.run(best_medium(transport))
        self.shortcut = self.medium.speed_up(self.call, lambda k, e: self.fail(KINDS[k].name, e))
        numbers = {host: number for number, host in enumerate(dict.fromkeys(transport.hosts))}
        self.team = Team(
            transport.rank, transport.size, 0, tuple(map(numbers.__getitem__, transport.hosts))
        )
        self.interrupted: str | None = None
        self.chooser = choice.Chooser(self.medium, self._rank_0s_tuning())

    def call(
        self,
        kind: int,
        x: Any,
        op: Any,
        root: Any,
        out: Any,
        algorithm: Any,
        opened: bool = False,
        axes: Any = (0, 0),
    ) -> Any:
        """`opened` says that `shortcut` has already found that the ranks' digests differ."""
        collective = KINDS[kind]
        call, source, target = describe(collective, self.team, x, op, root, out, algorithm, axes)
        team, name = self.team._replace(root=call.root), collective.name
        typical = None if opened else guess(call, team.size)
        expected = agree_on(typical, team) if typical else None
        done, calls = False, None
        if typical and expected and call.out in (None, expected.result):
            if algorithm == "auto" and call.axes == (0, 0):
                self._teach_shortcut(typical, expected.task)
            done, result = self._carry_out(digest(typical), call, expected, source, target)
        elif not opened:
            self.guard(name, self.medium.meet, _UNSURE)
        if not done:
            calls = self.share(name, call, Call)
            if len({each.root for each in calls}) > 1:
                raise mismatch(calls)
            done, result = self._carry_out(_SETTLED, call, agree(calls, team), source, target)
        if result is None or out is not None:
            return None if result is None else out
        return as_tensor(result) if x is None and calls and calls[root].tensor else like(x, result)

    def insist(self, call: Call, name: str) -> None:
        """Raises on every rank unless all made this call, and without a problem."""
        opening = _UNSURE if call.problem else digest(call)
        if self.guard(name, self.medium.meet, opening) and not call.problem:
            return
        calls = self.share(name, call, Call)
        if call.problem and all(each.problem == call.problem for each in calls):
            raise HetpsError(call.problem)
        raise mismatch(calls)

    def share(self, name: str, value: T, kind: Any) -> list[T]:
        """Every rank's `value`. All ranks must know by now that they are here."""
        encoded = msgspec.msgpack.encode(value)
        notes = self._all_gather(name, len(encoded).to_bytes(8) + encoded, _NOTE_BYTES)
        ends = [8 + int.from_bytes(note[:8]) for note in notes]
        if max(ends) > _NOTE_BYTES:
            notes = self._all_gather(name, len(encoded).to_bytes(8) + encoded, max(ends))
        return [
            msgspec.msgpack.decode(n[8:end], type=kind) for n, end in zip(notes, ends, strict=True)
        ]

    def together(self, action: Callable[[], T]) -> T:
        return together(self.transport, action)

    def run(self, name: str, coroutine: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return self.guard(name, lambda: self.transport.loop.run(coroutine()))

    def guard(self, name: str, action: Callable[..., T], *arguments: object) -> T:
        """Runs what talks to other ranks. Cut short, it leaves them out of step for good."""
        if self.interrupted:
            raise HetpsError(
                f"this communicator cannot be used since its {self.interrupted} was cut short; "
                "end the job, or make a new hetps.Communicator on every rank"
            )
        try:
            return action(*arguments)
        except BaseException as error:
            self.fail(name, error)

    def fail(self, name: str, error: BaseException) -> NoReturn:
        self.interrupted = name
        self.shortcut = self.call
        if isinstance(error, PeerTimeoutError):
            raise PeerTimeoutError(f"in {name}, {error}") from None
        raise error

    def _carry_out(
        self,
        opening: int,
        call: Call,
        agreed: Agreement,
        source: Array | None,
        target: Array | None,
    ) -> tuple[bool, Array | None]:
        task = agreed.task
        if agreed.result and target is None:
            target = np.empty(agreed.result.shape, task.dtype)
        operands = Operands(task, call.axes, source, target)
        algorithm = self.chooser.choose(task, call.algorithm)
        planned = algorithm not in (registry.DIRECT, registry.MPI)
        plan = registry.plan_for(task.collective, algorithm, task.team) if planned else None
        # Overflow gives infinity without a word, as it does in C and in MPI.
        with np.errstate(all="ignore"):
            done = self.guard(call.name, self._perform, opening, algorithm, plan, task, operands)
        if done:
            operands.write_back()
        return done, target

    def _perform(
        self, opening: int, algorithm: str, plan: Plan | None, task: Task, operands: Operands
    ) -> bool:
        x, out = operands.x, operands.out
        if algorithm == registry.DIRECT:
            return self.medium.direct(opening, task, x, out)
        if not self.medium.meet(opening):
            return False
        if plan:
            short = task.longest * task.dtype.itemsize <= slices.SHORTEST
            width = slices.LONGEST if short else self._slice_bytes
            self.transport.loop.run(execute(plan, task, self.transport, x, out, slice_bytes=width))
        else:
            library.run(self.transport.comm, task, x, out)
        return True

    @cached_property
    def _slice_bytes(self) -> int:
        return self.transport.loop.run(slices.fitting_slice(self.transport))

    def _all_gather(self, name: str, message: bytes, width: int) -> list[bytes]:
        mine = np.frombuffer(message[:width].ljust(width), np.uint8)
        rows = np.empty((self.team.size, width), np.uint8)
        task = agree_on(Call("all_gather", x=Form("uint8", (width,))), self.team).task
        self.guard(name, self.medium.direct, _SETTLED, task, mine, rows.reshape(-1))
        return [row.tobytes() for row in rows]

    def _teach_shortcut(self, call: Call, task: Task) -> None:
        if (most_bytes := self.chooser.direct_up_to(task.collective)) >= 0:
            self.medium.learn(call, task, most_bytes)

    def _rank_0s_tuning(self) -> choice.Table:
        """Other hosts may have another file, or none, and all ranks must choose alike."""
        key = choice.cluster_key(self.transport.hosts, self.medium)
        table = self.together(lambda: choice.load(key) if self.team.rank == 0 else {})
        return self.transport.loop.run(share(self.transport, table, choice.Table))[0]
