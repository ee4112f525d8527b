"""The C extension's side of a process group: its handshake, its plans and its background thread."""

import functools
import os
import struct
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from hetps._comm.algorithms.collective import KINDS
from hetps._comm.algorithms.plan import Plan
from hetps._comm.algorithms.task import Task
from hetps._comm.backends.executor import LANES
from hetps._comm.backends.handshake import Handshake, MessageHandshake
from hetps._comm.backends.lowering import Opcode, lower
from hetps._comm.backends.shared_memory import SharedMemoryHandshake
from hetps._comm.call import Call, seed
from hetps._comm.transport.base import HANDSHAKE, PLAN, YIELD_SECONDS, Transport
from hetps._core.devices import Array, dtype_name
from hetps._core.errors import HetpsError

if TYPE_CHECKING:
    from hetps._comm._native import Work

Ending = IntEnum("Ending", "PENDING SKIPPED OPENING_DIFFERS CALL_DIFFERS BROKEN COMPLETE", start=0)
"""How work on the background thread has ended; as in native/background.h."""

_NO_KERNEL = _A_PLAN = -1
_OPCODES = {"send": Opcode.SEND, "receive": Opcode.RECEIVE, "reduce": Opcode.COMBINE}
_CONCURRENT_PATIENCE = 150e-6  # Seconds of waiting in C, before the loop's other tasks go on.
_LOOK_SECONDS = 0.01
_REMEMBERED = 1024


class NativeEngine(Handshake):
    """Runs a group's handshakes and plans in the C extension, without the GIL.

    `python` is the same handshake in Python, which takes the ops and dtypes that C has no kernel
    for. An *operation* is a collective packed into bytes, as native/operation.h has it, and a
    *recipe* is what native/shortcut.h needs for one collective, op and dtype.
    """

    def __init__(
        self,
        transport: Transport,
        python: SharedMemoryHandshake | MessageHandshake,
        single_copy: bool,
        concurrent: bool,
    ) -> None:
        from hetps._comm import _native

        self._transport, self._python = transport, python
        self.shares_memory, self.capacity = python.shares_memory, python.capacity
        self.sums_like = python.sums_like
        self.description = f"{python.description.partition(',')[0]}, with the C extension"
        self.means = self.description if self.shares_memory else python.means
        self._recipes: list[dict[str | None, dict[np.dtype[Any], bytes]]] = [{} for _ in KINDS]
        self._plans: dict[int, bytes] = {}
        endpoint, ranks, offset, _ = transport.native()
        self.runs_plans = endpoint is not None
        tags = (HANDSHAKE.tag(), *(PLAN.tag(lane) for lane in range(LANES)))
        steps = None
        if isinstance(python, MessageHandshake):
            steps = packed(n for step in python.steps for n in (_OPCODES[step.verb], step.peer))
        self._context = context = _native.Context(
            endpoint,
            transport.rank,
            packed(ranks),
            tuple(tag + offset for tag in tags),
            python.memory,
            self._recipes,
            lambda context: self._wait(context.ready),
            spin=has_own_cores(transport),
            patience=_CONCURRENT_PATIENCE if concurrent else YIELD_SECONDS,
            capacity=python.capacity,
            steps=steps,
            single_copy=single_copy,
            plans=self._plans,
        )
        self.speed_up = context.bind  # type: ignore[method-assign]

    def most_bytes(self, task: Task) -> int:
        return self._python.most_bytes(task)

    def meet(self, digest: int, /) -> bool:
        return self._context.meet(digest)

    def direct(self, digest: int, task: Task, x: Array, out: Array) -> bool:
        if operation := self.lower("direct", task, in_place=False):
            return self.run(operation, x, out, digest)
        return self._python.direct(digest, task, x, out)

    def lower(self, algorithm: str, task: Task, in_place: bool) -> bytes | None:
        return _direct_operation(task, self.shares_memory)

    def lower_plan(self, plan: Plan, task: Task, slice_bytes: int, in_place: bool) -> bytes | None:
        return _plan_operation(plan, task, slice_bytes, in_place) if self.runs_plans else None

    def learn(self, call: Call, task: Task, most_bytes: int) -> None:
        if (kernel := _kernel_for(task)) is not None:
            recipe = struct.pack("QQQq", seed(call), most_bytes, task.dtype.itemsize, kernel)
            self._recipes[KINDS.index(task.collective)].setdefault(call.op, {})[task.dtype] = recipe

    def learn_plan(self, digest: int, in_place: bool, operation: bytes) -> None:
        """Lets the fast path run this plan for calls that have this digest."""
        if len(self._plans) >= _REMEMBERED:
            self._plans.clear()
        self._plans[digest ^ in_place] = operation

    def run(self, operation: bytes, x: Array, out: Array, digest: int | None = None) -> bool:
        """Runs an operation. Without a `digest`, a plan opens with no handshake."""
        return self._context.run(operation, x, out, digest or 0, digest is not None)

    def start(
        self, operation: bytes, x: Array, out: Array, digests: tuple[int, int], afresh: bool
    ) -> "Work":
        """Queues an operation for the background thread. Nothing else may run until it has ended.

        If the first digest is not 0, it is compared before the second. Once some work has stopped
        short, all later work is skipped, until some is started `afresh`.
        """
        return self._context.start(operation, x, out, *digests, afresh)

    def follow(self, work: "Work") -> Ending:
        """Waits for the oldest work, with the deadline that the background thread lacks."""
        while not (ending := work.wait(_LOOK_SECONDS)):
            before = self._context.waiting()
            self._wait(functools.partial(self._has_moved, work, before))
        return Ending(ending)

    async def completion(self, work: "Work") -> None:
        """`follow` for a coroutine, and for work on which the ranks are known to agree."""
        await self._transport.when(lambda: bool(work.wait(0)), self.awaited)
        if work.wait(0) != Ending.COMPLETE:
            raise HetpsError("a collective failed on the background thread; see what MPI printed")

    def stop(self) -> None:
        """Cuts short the work on the background thread, and ends that thread."""
        self._context.stop()

    def _has_moved(self, work: "Work", before: object) -> bool:
        return bool(work.wait(_LOOK_SECONDS)) or self._context.waiting() != before

    def _wait(self, ready: Callable[[], bool]) -> None:
        self._transport.meeting = self._context.waiting()[1]
        try:
            self._transport.wait_for(ready, self.awaited)
        finally:
            self._transport.meeting = 0

    def awaited(self) -> list[int]:
        """The ranks that the call in progress is waiting for."""
        peer = self._context.waiting()[0]
        if peer < 0 and isinstance(self._python, SharedMemoryHandshake):
            return self._python.absent()
        return [peer]


def has_own_cores(transport: Transport) -> bool:
    """Whether a wait should spin. Across hosts, yielding costs little beside the network."""
    return len(set(transport.hosts)) == 1 and transport.size <= (os.cpu_count() or 1)


def packed(numbers: Iterable[int]) -> bytes:
    return np.fromiter(numbers, np.int64).tobytes()


@functools.cache
def _kernels() -> dict[tuple[str, str], int]:
    from hetps._comm import _native

    return {names: index for index, names in enumerate(_native.kernels())}


def _kernel_for(task: Task) -> int | None:
    """The index of the task's kernel, or None if it needs one that C lacks."""
    if not task.reduction:
        return _NO_KERNEL
    return _kernels().get((task.reduction.op, dtype_name(task.dtype)))


@functools.lru_cache(maxsize=1024)
def _direct_operation(task: Task, in_boxes: bool) -> bytes | None:
    if (kernel := _kernel_for(task)) is None:
        return None
    spans = [span for route in task.routes for span in route] if in_boxes else task.places
    size, itemsize = task.longest if in_boxes else sum(task.lengths), task.dtype.itemsize
    header = (KINDS.index(task.collective), kernel, task.team.root, size * itemsize, len(spans))
    return packed([*header, *(n * itemsize for s in spans for n in (s.start, s.stop - s.start))])


@functools.lru_cache(maxsize=256)
def _plan_operation(plan: Plan, task: Task, slice_bytes: int, in_place: bool) -> bytes | None:
    if (kernel := _kernel_for(task)) is None:
        return None
    return packed([_A_PLAN, kernel, 0, task.nbytes, 0, *lower(plan, task, slice_bytes, in_place)])
