"""Carries one collective call from the user's arguments to its result."""

import contextvars
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import msgspec
import numpy as np

from hetps._comm import tuning
from hetps._comm.algorithms.collective import KINDS, Distribution
from hetps._comm.algorithms.registry import DIRECT
from hetps._comm.algorithms.task import Task
from hetps._comm.backends.gpu.context import GpuContext
from hetps._comm.backends.gpu.stream import CollectiveStream
from hetps._comm.backends.handshake import AGREED, ANY_SIZE, UNSURE
from hetps._comm.backends.native import Ending
from hetps._comm.background import Background
from hetps._comm.call import Agreement, ArraySpec, Call, agree, agree_on, digest, guess, mismatch
from hetps._comm.group import Choice, ProcessGroup
from hetps._comm.operands import (
    NUMBERS,
    Operands,
    describe,
    like,
    op_name,
    plain_operands,
    put_in,
    readable_view,
)
from hetps._comm.point_to_point.gpu import GpuMessages
from hetps._comm.point_to_point.mailbox import Mailbox
from hetps._comm.transport.channel import together
from hetps._comm.transport.gpu import GpuTransport
from hetps._comm.transport.mpi import MpiTransport
from hetps._comm.transport.routes import survey
from hetps._core.devices import HOST, Array, Device, Gpu, device_of, gpu, is_tensor, overlap, view
from hetps._core.errors import HetpsError, PeerTimeoutError, warn

T = TypeVar("T")

_SHARED_BYTES = 240  # `share` takes a second all-gather for a longer value.
_REMEMBERED = 1024
_FROM_THE_ROOT = {n for n, kind in enumerate(KINDS) if kind.has is Distribution.ALL_ON_ROOT}
_NON_BLOCKING = Call("a non-blocking call")


class _Prepared(NamedTuple):
    """All that is needed to run a call, except its arrays. It is cached for repeated calls."""

    opening: int
    """The digest that this rank gives in the handshake."""
    task: Task
    result: ArraySpec | None
    choice: Choice


class _Caller(threading.local):
    """What the calling thread has asked for."""

    stream_ordered = False


class Dispatcher:
    """The inside of a `Communicator`: checks each call across the ranks, and then runs it.

    A call enters at `shortcut`, and takes the first of three paths that can handle it:

    - the C extension, for plain arrays of a dtype that it has seen (or, for a plan, a shape);
    - `_repeat`, for plain arrays like those of an earlier call;
    - `call`, which takes anything, and explains what is wrong.

    All three open with the same handshake, so the ranks need not take the same path. In these
    methods `kind` is a collective's index in `KINDS`, and `name` is the call that an error names.
    """

    def __init__(self, transport: MpiTransport) -> None:
        self.transport = transport
        self.mailbox = Mailbox(transport, self)
        self.group = ProcessGroup(transport, slice_bytes=None)
        self.handshake = self.group.connect(transport.comm, tuning.shared(transport), False)
        self.team = self.group.team
        self._fastest = self.handshake.speed_up(
            self._repeat, lambda kind, error: self.fail(KINDS[kind].name, error)
        )
        self.shortcut = self._fastest
        self.background = Background()
        self.unusable: str | None = None
        """Why no more calls can be made."""
        self._cut_short, self._caller = False, _Caller()
        self._array_types: tuple[type, ...] = (np.ndarray,)
        self._remembered: dict[tuple[object, ...], _Prepared] = {}
        # Overflow gives infinity without a warning, as it does in C and in MPI.
        self._quietly = contextvars.Context().run
        self._quietly(np.seterr, all="ignore")
        self.identity = self.share("Communicator", secrets.token_hex(16), str)[0]
        """The same on all ranks, and no other dispatcher's."""

    @property
    def gpus(self) -> GpuContext | None:
        return self.group.gpus

    def close(self) -> None:
        """Frees all that it holds. Every rank must close its dispatchers in the same order."""
        self.retire()
        if self.gpus and self.mailbox.gpu:
            self.gpus.close_ipc()
            self.mailbox.gpu.close_ipc()
        self.transport.close(*self.mailbox.transports)  # Which shows that all ranks are here.
        self.close_group()
        self.group, self._remembered, self.mailbox.gpu = ProcessGroup(self.transport), {}, None

    def close_group(self) -> None:
        self.group.close(abort=self._cut_short)

    def flush(self) -> None:
        """Leaves no message under way, as MPI requires before it ends."""
        try:
            if not self._cut_short:
                self._finish_queued()
        except PeerTimeoutError as error:
            self._cut_short = True
            warn(f"in a stream-ordered collective, {str(error).removesuffix('.')}")
        self.mailbox.retire()
        for transport in (self.transport, *self.mailbox.transports):
            if self._cut_short:
                transport.abandon()
            else:
                transport.loop.run(transport.flush())
        if self._cut_short:
            list(self.transport.discard())
            self.transport.poll()

    def retire(self) -> None:
        """Refuses further calls, and frees what this rank can free without the others."""
        self.unusable = self.unusable or "this communicator was closed; make a new one"
        self.shortcut = self._fastest = self.call
        self.background = Background()  # The old one's thread ends once nothing refers to it.
        self.group.engine = self.group.plans.engine = None
        self.handshake.release()
        self.mailbox.retire()

    def start(self, name: str, action: Callable[[], T]) -> Future[T]:
        """Makes the calls in `action` without blocking, after those that were started before."""
        # Swapped, so that a program without non-blocking calls never pays for the check.
        self.shortcut = self._after_background
        return self.background.start(partial(self._in_background, name, action))

    def _in_background(self, name: str, action: Callable[[], T], opened: bool = False) -> T:
        # Ranks that mix the two forms may be making different calls that look alike.
        self.insist(_NON_BLOCKING, name, opened)
        with self.ordering(by_stream=False):  # Without threads, this is the caller's own.
            return action()

    @contextmanager
    def ordering(self, by_stream: bool) -> Iterator[None]:
        """A context that says whether this thread's calls may return before the GPU is done."""
        before, self._caller.stream_ordered = self._caller.stream_ordered, by_stream
        try:
            yield
        finally:
            self._caller.stream_ordered = before

    def settle(self, device: Device) -> None:
        """Ends a call, so that its caller may use the result."""
        if self._caller.stream_ordered:
            device.hand_over()
        else:
            device.finish()

    def wait_for_gpu(self, name: str) -> None:
        """Waits for the stream-ordered calls, and raises if one has failed."""
        self.take_turn()
        if self.gpus:
            self.guard(name, self._finish_queued)

    def _finish_queued(self) -> None:
        if self.gpus:
            self.transport.loop.run(self.gpus.stream.completion())

    def start_collective(self, *arguments: Any) -> Future[Any]:
        """`shortcut` without blocking.

        A call like an earlier one starts at once on the C extension's thread, which needs no GIL.
        The Python thread then only keeps its deadline, and takes over if the ranks disagree.
        """
        kind, x, op, root, out, algorithm = arguments
        name, engine = KINDS[kind].name, self.group.engine

        def action() -> Any:
            return self._fastest(*arguments)

        ready = self._ready_for_c(*arguments) if self.background.allows_c else None
        if not engine or not ready or self.unusable:
            return self.start(name, action)
        opening, operation, result, flat_x, flat_out = ready
        digests = (digest(_NON_BLOCKING), opening)
        work = engine.start(operation, flat_x, flat_out, digests, afresh=self.background.is_idle)

        def follow() -> Any:
            ending = self.guard(name, engine.follow, work)
            if ending is Ending.COMPLETE:
                return None if result is None else like(x, result) if out is None else out
            if ending is Ending.CALL_DIFFERS:
                return self.call(kind, x, op, root, out, algorithm, opened=True)
            return self._in_background(name, action, opened=ending is Ending.OPENING_DIFFERS)

        self.shortcut = self._after_background
        return self.background.start(follow, in_c=True)

    def _ready_for_c(
        self, kind: int, x: Any, op: Any, root: Any, out: Any, algorithm: Any
    ) -> tuple[int, bytes, Array | None, Array, Array] | None:
        """The digest, operation, result and flat arrays of a call that is like an earlier one."""
        try:
            # As for writing, which refuses a tensor that would have to be copied now.
            source, target = (view(a, for_writing=True) if is_tensor(a) else a for a in (x, out))
            form = (source.dtype, source.shape, HOST)
            known = self._remembered[kind, op_name(op), root, algorithm, *form]
        except (HetpsError, AttributeError, KeyError, TypeError):
            return None
        if type(source) is not np.ndarray or type(root) is not int:
            return None
        arrays = plain_operands(known.task, known.result, source, target)
        operation = arrays and self._lowered(known, *arrays[1:])
        return (known.opening, operation, *arrays) if arrays and operation else None

    def _after_background(self, *arguments: Any) -> Any:
        if self.background.wait():
            self.shortcut = self._fastest
        return self._fastest(*arguments)

    def _repeat(
        self, kind: int, x: Any, op: Any, root: Any, out: Any, algorithm: Any, opened: bool = False
    ) -> Any:
        """`call`, but quick for plain arrays like those of an earlier call."""
        known = None
        if type(x) in self._array_types and type(root) is int and not opened:
            device = device_of(x)
            try:  # noqa: SIM105  (suppress would cost a tenth of the call)
                known = self._remembered.get((kind, op, root, algorithm, x.dtype, x.shape, device))
            except TypeError:
                pass
        elif (type(x) in NUMBERS or is_tensor(x)) and kind not in _FROM_THE_ROOT:
            # A root's tensor or number is left as it is, for the sake of ranks that passed None.
            return self._unwrap(kind, x, op, root, out, algorithm)
        if known and (arrays := plain_operands(known.task, known.result, x, out)):
            target, flat_x, flat_out = arrays
            perform = self._perform if device is HOST else partial(self._perform_on, device)
            if self.guard(KINDS[kind].name, self._quietly, perform, known, flat_x, flat_out):
                return target
            opened = True
        elif not opened and (named := op_name(op)) is not op:
            return self.shortcut(kind, x, named, root, out, algorithm)
        return self.call(kind, x, op, root, out, algorithm, opened)

    def _unwrap(self, kind: int, x: Any, op: Any, root: Any, out: Any, algorithm: Any) -> Any:
        try:
            source = readable_view(x, op_name(op), self.team.size)
            target = view(out, for_writing=True) if is_tensor(out) else out
        except HetpsError:
            return self.call(kind, x, op, root, out, algorithm)
        result = self.shortcut(kind, source, op, root, target, algorithm)
        return None if result is None else like(x, result) if out is None else out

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
        counts: Any = None,
    ) -> Any:
        """The general path. `opened` says that a handshake already found the digests unequal."""
        self.take_turn()
        name = KINDS[kind].name
        given = Call(name, op, root, algorithm, axes, counts=counts)
        call, source, target = describe(given, self.team, x, out)
        device = next((device_of(array) for array in (source, target) if array is not None), None)
        if self.gpus and device not in (None, HOST, self.gpus.device):
            problem = f"this communicator works on {self.gpus.device.name}; move the array there"
            call = Call(call.name, problem=problem)
        team = self.team._replace(root=call.root)
        # Setting up for GPUs takes all ranks, so they must first know that they agree.
        typical = None if opened or not (self.gpus or device is HOST) else guess(call, team.size)
        expected = agree_on(typical, team) if typical else None
        done, calls, prepared = False, None, None
        if typical and expected and call.out in (None, expected.result):
            # The other ranks may be making another call, and must not be left waiting.
            with suppress(HetpsError):
                prepared = self._prepare(digest(typical), call, expected)
        if typical and prepared:
            if call.axes == (0, 0) and not call.counts:
                self._remember(kind, typical, prepared)
            done, result, call = self._carry_out(prepared, call, source, target)
        elif not opened:
            self.guard(name, self.handshake.meet, UNSURE)
        while not done:
            calls = self.share(name, call, Call)
            if len({each.root for each in calls}) > 1:
                raise mismatch(calls)
            agreed = agree(calls, team)
            if agreed.task.gpu:
                self.use_gpu(device)
            prepared = self._prepare(AGREED, call, agreed)
            done, result, call = self._carry_out(prepared, call, source, target)
        if result is None or out is not None:
            return None if result is None else out
        return put_in(calls[root].container, result) if x is None and calls else like(x, result)

    def insist(self, call: Call, name: str, opened: bool = False) -> None:
        """Raises on every rank unless all made this call, and without a problem."""
        self.take_turn()
        opening = UNSURE if call.problem else digest(call)
        if not opened and self.guard(name, self.handshake.meet, opening) and not call.problem:
            return
        calls = self.share(name, call, Call)
        if call.problem and all(each.problem == call.problem for each in calls):
            raise HetpsError(call.problem)
        raise mismatch(calls)

    def share(self, name: str, value: T, kind: Any) -> list[T]:
        """Every rank's `value`. All ranks must know by now that they are here."""
        self.take_turn()
        encoded = msgspec.msgpack.encode(value)
        framed = len(encoded).to_bytes(8) + encoded
        rows = self._all_gather(name, framed, _SHARED_BYTES)
        ends = [8 + int.from_bytes(row[:8]) for row in rows]
        if max(ends) > _SHARED_BYTES:
            rows = self._all_gather(name, framed, max(ends))
        return [msgspec.msgpack.decode(rows[n][8:end], type=kind) for n, end in enumerate(ends)]

    def together(self, action: Callable[[], T]) -> T:
        """Runs `action` on every rank. If it fails on any, it raises on all."""
        self.take_turn()
        return together(self.transport, action)

    def take_turn(self) -> None:
        """Waits for the non-blocking calls that came before this one."""
        self.background.wait()
        if self.unusable:
            raise HetpsError(self.unusable)

    def guard(self, name: str, action: Callable[..., T], *arguments: object) -> T:
        """Runs an action that communicates. If it raises, the communicator becomes unusable."""
        if self.unusable:
            raise HetpsError(self.unusable)
        try:
            return action(*arguments)
        except BaseException as error:
            self.fail(name, error)

    def fail(self, name: str, error: BaseException) -> NoReturn:
        """Refuses all further calls, since the ranks are now out of step, and raises `error`."""
        self.unusable = (
            f"this communicator cannot be used since its {name} was cut short; "
            "end the job, or make a new hetps.Communicator on every rank"
        )
        self._cut_short = True
        self.close_group()  # Or a kernel that waits for a peer would hold up its stream.
        self.shortcut = self._fastest = self.call
        self.mailbox.retire()
        if isinstance(error, PeerTimeoutError):
            raise PeerTimeoutError(f"in {name}, {error}") from None
        if isinstance(error, MemoryError):
            raise HetpsError(f"in {name}, {_no_memory(error)}") from None
        raise error

    def use_gpu(self, device: Device | None) -> GpuContext:
        """Sets up for GPU buffers. Call it on every rank; `None` means the current GPU."""
        if self.gpus:
            return self.gpus
        mine = self.together(lambda: device if isinstance(device, Gpu) else gpu())

        def set_up() -> GpuContext:
            routes = survey(self.transport, mine)
            transport = GpuTransport(self.transport, mine, routes)
            stream = CollectiveStream(self.transport, range(self.team.size), mine)
            return GpuContext(transport, mine, routes, stream)

        with mine.current():
            self.group.use_gpus(gpus := self.guard("the set-up for GPUs", set_up))
        self.mailbox.gpu = GpuMessages(mine, gpus.routes, *self.mailbox.transports)
        self._array_types += (mine.cupy.ndarray,)
        return gpus

    def _prepare(self, opening: int, call: Call, agreed: Agreement) -> _Prepared:
        return _Prepared(opening, *agreed, self.group.choose(agreed.task, call.algorithm))

    def _carry_out(
        self, prepared: _Prepared, call: Call, source: Array | None, target: Array | None
    ) -> tuple[bool, Array | None, Call]:
        """Returns whether the ranks agreed, the result, and the call to report if they did not."""
        task = prepared.task
        home = self.gpus.device if task.gpu and self.gpus else HOST
        device = HOST if prepared.choice.backend.on_host else home
        with home.current():
            try:
                if prepared.result and target is None:
                    target = home.empty(prepared.result.shape, task.dtype)
                operands = Operands(task, call, source, target, device)
            except MemoryError as error:
                self.guard(call.name, self.handshake.meet, UNSURE)
                return False, None, Call(call.name, problem=_no_memory(error))
            arrays = (operands.x, operands.out)
            if done := self.guard(call.name, self._quietly, self._perform, prepared, *arrays):
                operands.write_back()
                self.settle(home)
        return done, target, call

    def _perform(self, prepared: _Prepared, x: Array, out: Array) -> bool:
        opening, task, _, choice = prepared
        if task.gpu and not choice.launch:  # It must not pass on what a failed call has left.
            self._finish_queued()
        if choice.backend is self.handshake:  # The data rides along with the digests.
            return self.handshake.direct(opening, task, x, out)
        if self.group.engine and (operation := self._lowered(prepared, x, out)):
            if opening != AGREED:
                self.group.engine.learn_plan(opening, overlap(x, out), operation)
            return self.group.engine.run(operation, x, out, opening)
        if not self.handshake.meet(opening):
            return False
        if choice.launch and self.gpus and self._caller.stream_ordered:
            self.gpus.stream.queue(choice.launch, x, out, in_line=True)
        else:
            self.transport.loop.run(choice.run(x, out))
        return True

    def _perform_on(self, device: Device, prepared: _Prepared, x: Array, out: Array) -> bool:
        with device.current():
            agreed = self._perform(prepared, x, out)
            self.settle(device)
        return agreed

    def _lowered(self, prepared: _Prepared, x: Array, out: Array) -> bytes | None:
        (algorithm, backend, *_), task = prepared.choice, prepared.task
        return backend.lower(algorithm, task, not task.gpu and overlap(x, out))

    def _all_gather(self, name: str, message: bytes, width: int) -> list[bytes]:
        mine = np.frombuffer(message[:width].ljust(width), np.uint8)
        rows = np.empty((self.team.size, width), np.uint8)
        task = agree_on(Call("all_gather", x=ArraySpec("uint8", (width,))), self.team).task
        self.guard(name, self.handshake.direct, AGREED, task, mine, rows.reshape(-1))
        return [row.tobytes() for row in rows]

    def _remember(self, kind: int, call: Call, prepared: _Prepared) -> None:
        task = prepared.task
        if len(self._remembered) >= _REMEMBERED:
            self._remembered.clear()
        assert call.x
        key = (kind, call.op, call.root, call.algorithm, task.dtype, call.x.shape)
        if task.gpu:
            if self.gpus and not prepared.choice.backend.on_host:
                self._remembered[*key, self.gpus.device] = prepared
            return
        self._remembered[*key, HOST] = prepared
        bands = self.group.table(gpu=False).get(task.collective.name, ())
        others = (band.from_bytes for band in bands if band.algorithm != DIRECT)
        # Up to this size "auto" is sure to mean "direct", which the C extension runs by itself.
        most = min(min(others, default=ANY_SIZE) - 1, self.handshake.most_bytes(task))
        if call.algorithm == "auto" and most >= 0 and not task.collective.is_scan:
            self.handshake.learn(call, task, most)


def _no_memory(error: MemoryError) -> str:
    return f"there is too little memory ({error}); free some, or work in place with out="
