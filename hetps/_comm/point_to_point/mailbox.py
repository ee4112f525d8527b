"""Matches the users' messages to their receives, by source and tag, as MPI does."""

import numbers
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hetps._comm.call import Container
from hetps._comm.operands import (
    checked_rank,
    container_of,
    form_of,
    put_in,
    readable_view,
    view_out,
    writable_view,
)
from hetps._comm.point_to_point import frames
from hetps._comm.point_to_point.frames import Envelope, PythonFrames
from hetps._comm.point_to_point.gpu import GpuMessages
from hetps._comm.transport import departures
from hetps._comm.transport.base import NAP_SECONDS
from hetps._comm.transport.mpi import MpiTransport
from hetps._comm.transport.world import allows_threads
from hetps._core import devices
from hetps._core.devices import Array, as_bytes, device_of, moved_to, on_gpu, to_host
from hetps._core.errors import HetpsError

if TYPE_CHECKING:
    from hetps._comm.dispatcher import Dispatcher

_ON_GPU, _POSTED = 4, 8  # Added to a `Container` in an envelope's kind. For the second, see `gpu`.
_TAG_LIMIT = 2**63
_LENT_BYTES = 32 << 10  # Shorter messages are copied anyway.


class _Message(NamedTuple):
    """A message that has arrived whole."""

    source: int
    kind: int
    array: Array


class Receive:
    """One call of `recv`. A `source` of None takes any rank's message."""

    def __init__(self, source: int | None, tag: int, out: Any, owner: object) -> None:
        self.source, self.tag, self.out = source, tag, out
        self.target = None if out is None else writable_view(out)
        self.owner = owner
        """Kept alive until the message has come."""
        self.message: _Message | None = None

    def buffer_for(self, envelope: Envelope) -> Array:
        target = self.target
        fits = target is not None and (target.shape, target.dtype) == envelope[2:]
        if target is not None and fits and target.flags.c_contiguous and not on_gpu(target):
            return target
        return np.empty(envelope.shape, envelope.dtype)


def _declined(*arguments: object) -> bool:
    return False


class Mailbox:
    """A communicator's point-to-point calls, which go on while a non-blocking collective runs.

    All frames travel on one tag, and are taken from each rank in order. One that no receive is
    waiting for is kept until one is. While nothing is kept or waiting, a plain call needs no
    matching, and the C extension makes it alone.
    """

    def __init__(self, transport: MpiTransport, dispatcher: "Dispatcher") -> None:
        self._dispatcher, self._rank, self._size = dispatcher, transport.rank, transport.size
        self.transports = (transport.for_another_thread(), transport.for_another_thread())
        self._recipes: frames.Recipes = {}
        self._sender, self._receiver = (
            frames.best_frames(each, self._recipes, lambda: transport.timeout)
            for each in self.transports
        )
        self._in_c = not isinstance(self._sender, PythonFrames)
        self._posted: list[Receive] = []
        self._kept: dict[int, deque[_Message]] = {}
        """By tag."""
        self._lock = threading.RLock()
        self._has_helper = False
        self.gpu: GpuMessages | None = None
        """Set once the ranks know the paths between their GPUs."""
        self._choose_paths()

    def retire(self) -> None:
        """Forgets the receives that are waiting, and lets go of the C extension's memory."""
        self._in_c, self._posted, self._kept = False, [], {}
        self._sender, self._receiver = map(PythonFrames, self.transports)
        self._choose_paths()

    def _choose_paths(self) -> None:
        unmatched = self._posted or self._kept
        self._quick_send: Callable[..., bool] = self._sender.send if self._in_c else _declined
        self._quick_receive: Callable[..., bool | bytes] = (
            self._receiver.receive if self._in_c and not unmatched else _declined
        )

    def send(self, x: Any, dest: Any, tag: Any) -> None:
        try:
            if self._quick_send(x, dest, tag, 0, False):
                return
        except BaseException as error:
            self._dispatcher.fail("send", error)
        dest, tag, array = checked_rank(dest, self._size), _checked_tag(tag), readable_view(x)
        kind, guard = container_of(x) + _ON_GPU * on_gpu(array), self._dispatcher.guard
        if dest == self._rank:
            guard("send", self._send_to_self, array, tag, kind)
            return
        if self.gpu and device_of(array) is self.gpu.device:
            posted = guard("send", self.gpu.post, array, dest)
            kind, array = (kind, array) if posted is None else (kind + _POSTED, posted)
        array = to_host(array)
        self._recipes[array.dtype] = frames.recipe_for(array.dtype)
        plain = np.require(array, requirements=["C", "A"])
        guard("send", self._sender.send, plain, dest, tag, kind, False)

    def recv(self, source: Any, out: Any, tag: Any) -> Any:
        try:
            if (frame := self._quick_receive(source, tag, out)) is True:
                return out
        except BaseException as error:
            self._dispatcher.fail("recv", error)
        receive = self._post(source, out, tag)
        if isinstance(frame, bytes):
            self._dispatcher.guard("recv", self._take, frame, source)
        if not receive.message:
            self._dispatcher.guard("recv", self.wait, receive)
        return self.result(receive)

    def sendrecv(self, x: Any, dest: Any, source: Any, out: Any, tag: Any) -> Any:
        if not (type(source) is int and 0 <= source < self._size) and source is not None:
            checked_rank(source, self._size)
        is_long, context = type(x) is np.ndarray and x.nbytes > _LENT_BYTES, self._receiver
        if (
            is_long
            and self._quick_receive is not _declined
            and (out is None or type(out) is np.ndarray)
        ):
            # The peer is about to receive too, so the two can copy both messages side by side.
            lent = x.copy() if out is not None and devices.overlap(x, out) else x
            if self._dispatcher.guard("send", context.send, lent, dest, tag, 0, True):
                try:
                    return self.recv(source, out, tag)
                finally:
                    context.settle(lent)
        self.send(x, dest, tag)
        return self.recv(source, out, tag)

    def start_recv(self, source: Any, out: Any, tag: Any, owner: object) -> Receive:
        """Posts a receive. A thread looks for its message, if MPI allows threads."""
        with self._lock:
            receive = self._post(source, out, tag, owner)
            if self._posted and not self._has_helper and allows_threads():
                self._has_helper = True
                threading.Thread(target=self._help, name="hetps recv", daemon=True).start()
        return receive

    def has_come(self, receive: Receive) -> bool:
        """Takes in the messages that some receive may be waiting for, and tests this one."""
        with self._lock:
            if not receive.message:
                self._dispatcher.guard("recv", self._take_arrivals)
        return receive.message is not None

    def wait(self, receive: Receive, timeout: float | None = None) -> None:
        """Raises `PeerTimeoutError` after `timeout` seconds, or else the communicator's."""
        transport = self.transports[0]

        def awaited() -> list[int]:
            if receive.source is not None:
                return [receive.source]
            peers = transport.peers()
            return sorted({*peers} - {*departures.among(transport.comm, peers)}) or peers

        transport.timeout = self._dispatcher.transport.timeout if timeout is None else timeout
        transport.wait(lambda: self.has_come(receive), awaited)

    def result(self, receive: Receive) -> Any:
        """What `recv` returns, once the message has come."""
        assert receive.message
        source, kind, array = receive.message
        value = receive.out if array is receive.target else self._unpack(receive, kind, array)
        return (value, source) if receive.source is None else value

    def _unpack(self, receive: Receive, kind: int, array: Array) -> Any:
        if kind < _ON_GPU and receive.target is None:
            return put_in(Container(kind), array)
        try:
            gpus = self._dispatcher.gpus
            if receive.target is not None or on_gpu(array):
                device = device_of(array if receive.target is None else receive.target)
            else:
                device = gpus.device if gpus else devices.gpu()
            with device.current():
                result = moved_to(device, array)
                if receive.out is not None:
                    view_out(receive.out, form_of(result))[...] = result
                elif result is array:
                    result = array.copy()  # From the pool of the caller's stream, not the taker's.
                device.finish()
        except HetpsError as error:
            error.received = to_host(array)  # type: ignore[attr-defined]
            raise
        return put_in(Container(kind % _ON_GPU), result) if receive.out is None else receive.out

    def _post(self, source: Any, out: Any, tag: Any, owner: object = None) -> Receive:
        source = None if source is None else checked_rank(source, self._size)
        receive = Receive(source, _checked_tag(tag), out, owner)
        if receive.target is not None:
            self._recipes[receive.target.dtype] = frames.recipe_for(receive.target.dtype)
        with self._lock:
            kept = self._kept.get(receive.tag, deque())
            index = next((n for n, m in enumerate(kept) if source in (None, m.source)), None)
            if index is None:
                self._posted.append(receive)
            else:
                receive.message, receive.owner = kept[index], None
                del kept[index]
                if not kept:
                    del self._kept[receive.tag]
            self._choose_paths()
        return receive

    def _help(self) -> None:
        with suppress(HetpsError):  # Whoever waits will find the communicator unusable.
            while self._has_helper:
                time.sleep(NAP_SECONDS)
                with self._lock:
                    if self._posted:
                        self._dispatcher.guard("recv", self._take_arrivals)
                    self._has_helper = bool(self._posted)

    def _take_arrivals(self) -> None:
        transport, wanted = self.transports[1], {receive.source for receive in self._posted}
        transport.timeout = self._dispatcher.transport.timeout
        for each in [None] if None in wanted else wanted - {self._rank}:
            for source in transport.probe(each, frames.FRAME_TAG):
                frame = self._receiver.receive(source, 0, None)
                assert isinstance(frame, bytes)
                self._take(frame, source)

    def _take(self, frame: bytes, source: int) -> None:
        envelope, data = frames.open_frame(frame)

        def fill(array: Array) -> None:
            if len(data) < array.nbytes:
                self._receiver.receive_body(as_bytes(array), source)
            else:
                as_bytes(array).data[:] = data

        with self._lock:
            if envelope.kind >= _POSTED:
                fill(posted := np.empty(*envelope[2:]))
                array = self._fetch(posted, source)
            else:
                receive = self._taker(envelope.tag, source)
                fill(array := receive.buffer_for(envelope) if receive else np.empty(*envelope[2:]))
            self._deliver(_Message(source, envelope.kind % _POSTED, array), envelope.tag)

    def _fetch(self, posted: Array, source: int) -> Array:
        # The sender may have finished setting up for GPUs a moment sooner.
        self.transports[1].wait(lambda: bool(self.gpu), lambda: [source])
        assert self.gpu
        return self.gpu.fetch(posted, source)

    def _send_to_self(self, array: Array, tag: int, kind: int) -> None:
        with device_of(array).current():
            copy = array.copy()
            device_of(array).finish()
        self._deliver(_Message(self._rank, kind, copy), tag)

    def _taker(self, tag: int, source: int) -> Receive | None:
        return next((r for r in self._posted if r.tag == tag and r.source in (None, source)), None)

    def _deliver(self, message: _Message, tag: int) -> None:
        """Gives a message to the first receive that takes it, or else keeps it."""
        with self._lock:
            if receive := self._taker(tag, message.source):
                self._posted = [other for other in self._posted if other is not receive]
                receive.message, receive.owner = message, None
            else:
                self._kept.setdefault(tag, deque()).append(message)
            self._choose_paths()


def _checked_tag(tag: object) -> int:
    if not isinstance(tag, int | numbers.Integral) or not 0 <= int(tag) < _TAG_LIMIT:
        raise HetpsError(f"a tag must be a whole number from 0 to 2**63 - 1, not {tag!r}")
    return int(tag)
