"""The public collectives."""

import atexit
import math
import numbers
import os
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import numpy as np

from hetps._collectives.algorithms import ALL_REDUCE
from hetps._collectives.operands import Operands, like, view_out
from hetps._collectives.reductions import reduction
from hetps._collectives.shared import best_medium
from hetps._collectives.signature import Signature, all_reduce_call, mismatch
from hetps._devices import Array, as_tensor, is_tensor, view
from hetps._errors import HetpsError, PeerTimeoutError, suggest
from hetps._transport.base import Topic
from hetps._transport.channel import Channel, share
from hetps._transport.mpi import MpiTransport
from hetps._transport.world import end_job_on_uncaught_exception, load_mpi, world

if TYPE_CHECKING:
    from mpi4py import MPI

T = TypeVar("T")

DEFAULT_TIMEOUT = 1800.0


class Communicator:
    """Collectives among the ranks of an mpi4py communicator, all of which must construct it.

    A call that has waited `timeout` seconds raises `PeerTimeoutError`. One thread at a time may
    use a communicator.
    """

    def __init__(self, comm: "MPI.Intracomm", *, timeout: float = DEFAULT_TIMEOUT) -> None:
        if not isinstance(comm, load_mpi().Intracomm) or not comm:
            raise HetpsError(
                f"expected an mpi4py intracommunicator that this rank is in, not {comm!r}; "
                "hetps.init() gives all ranks"
            )
        self._transport = transport = MpiTransport(comm, _checked_timeout(timeout))
        transport.hosts = transport.loop.run(share(transport, socket.gethostname(), str))
        self._medium = transport.loop.run(best_medium(transport))
        self._shortcut = self._medium.shortcut
        self._interrupted: str | None = None
        atexit.register(self._leave, os.getpid())

    @property
    def rank(self) -> int:
        return self._transport.rank

    @property
    def size(self) -> int:
        return self._transport.size

    def __repr__(self) -> str:
        return f"<hetps.Communicator: rank {self.rank} of {self.size}, {self._medium.description}>"

    def all_reduce(self, x: T, op: str = "sum", out: Any = None, algorithm: str = "auto") -> T:
        """Combines every rank's `x`, element by element. All ranks get the same bits.

        `op` is sum, prod, mean, min, max, lor, land, lxor, bor, band or bxor. The result is
        written to `out` if that is given, which may be `x`. `algorithm` is "auto" or "ring".
        """
        if algorithm == "auto":
            try:
                result: T = self._shortcut(x, op, out)
            except BaseException as error:
                self._fail("all_reduce", error)
            if result is False:
                array = view(x)
                self._disagree(Signature(all_reduce_call(op, "auto", array.dtype), array.shape))
            if result is not None:
                return result
        return self._all_reduce(x, op, out, algorithm)

    def _all_reduce(self, x: T, op: str, out: Any, algorithm: str) -> T:
        try:
            source = view(x)
            how = reduction(op, source.dtype)
            algorithms = ("auto", *ALL_REDUCE)
            if algorithm not in algorithms:
                raise HetpsError(f"no algorithm {algorithm!r}. {suggest(algorithm, algorithms)}")
            if out is None:
                target = np.empty(source.shape, source.dtype)
            else:
                target = view_out(out, source.shape, source.dtype)
        except HetpsError as problem:
            self._refuse("all_reduce", problem)

        signature = Signature(all_reduce_call(op, algorithm, source.dtype), source.shape)
        # Overflow gives infinity without a word, as it does in C and in MPI.
        with np.errstate(all="ignore"):
            operands = Operands(source, target, how.dtype)
            arguments = (signature.digest(), how, operands.x, operands.out)
            if algorithm == "auto":
                agreed = self._guard("all_reduce", self._medium.all_reduce, *arguments)
            else:
                agreed = self._guard(
                    "all_reduce", self._medium.all_reduce_by, algorithm, *arguments
                )
            if not agreed:
                self._disagree(signature)
            operands.write_back()
        return cast(T, like(x, target) if out is None else out)

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._agree("barrier", Signature("barrier()"))

    def send(self, x: Any, dest: int) -> None:
        """Sends a copy of `x`, and returns without waiting for the `recv`."""
        channel, copy = self._channel(dest), np.array(view(x), order="C")
        self._guard("send", channel.send, is_tensor(x), copy)
        self._transport.poll()

    def recv(self, source: int, out: Any = None) -> Any:
        """The next array or tensor that `source` sent here, written to `out` if that is given.

        If `out` does not fit, the error has the array that arrived as its attribute `received`.
        """
        channel = self._channel(source)
        target = None if out is None else view_out(out, view(out).shape, view(out).dtype)

        def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
            fits = target is not None and (target.shape, target.dtype) == (shape, dtype)
            if target is not None and fits and target.flags.c_contiguous:
                return target
            return np.empty(shape, dtype)

        run = self._transport.loop.run
        was_tensor, (array,) = self._guard("recv", lambda: run(channel.receive(allocate)))
        if out is None:
            return as_tensor(array) if was_tensor else array
        if array is not target:
            try:
                view_out(out, array.shape, array.dtype)[...] = array
            except HetpsError as error:
                error.received = array  # type: ignore[attr-defined]
                raise
        return out

    def _channel(self, peer: int) -> Channel[bool]:
        if not isinstance(peer, numbers.Integral) or not 0 <= peer < self.size:
            raise HetpsError(f"there is no rank {peer!r}; the ranks are 0 to {self.size - 1}")
        return Channel(self._transport, int(peer), Topic.USER, incoming=bool)

    def _agree(self, call: str, signature: Signature) -> None:
        if not self._guard(call, self._medium.meet, signature.digest()):
            self._disagree(signature)

    def _disagree(self, signature: Signature) -> NoReturn:
        raise mismatch(self._share(str(signature), str))

    def _refuse(self, call: str, problem: HetpsError) -> NoReturn:
        """Takes part before it raises: the other ranks' arguments may be good."""
        self._agree(call, Signature(f"{call} with bad arguments: {problem}"))
        raise problem from None

    def _share(self, value: T, kind: Any) -> list[T]:
        run = self._transport.loop.run
        return self._guard("an exchange", lambda: run(share(self._transport, value, kind)))

    def _guard(self, call: str, action: Callable[..., T], *arguments: object) -> T:
        """Runs what talks to other ranks. Cut short, it leaves them out of step for good."""
        if self._interrupted:
            raise HetpsError(
                f"this communicator cannot be used since its {self._interrupted} was cut short; "
                "end the job, or make a new hetps.Communicator on every rank"
            )
        try:
            return action(*arguments)
        except BaseException as error:
            self._fail(call, error)

    def _fail(self, call: str, error: BaseException) -> NoReturn:
        self._interrupted = call
        self._shortcut = lambda x, op, out: None
        if isinstance(error, PeerTimeoutError):
            raise PeerTimeoutError(f"in {call}, {error}") from None
        raise error

    def _leave(self, process: int) -> None:
        if os.getpid() != process or load_mpi().Is_finalized():
            return
        try:
            if not self._interrupted:
                self._transport.loop.run(self._transport.flush())
        except PeerTimeoutError as error:
            print(f"hetps: a send was never received: {error}", file=sys.stderr)
        self._transport.abandon()


def _checked_timeout(timeout: float) -> float:
    if not isinstance(timeout, numbers.Real) or math.isnan(timeout) or timeout <= 0:
        raise HetpsError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    return float(timeout)


_world: Communicator | None = None


def init(*, timeout: float | None = None) -> Communicator:
    """Starts MPI, and returns the communicator of all ranks; later calls return the same one.

    From here on an uncaught exception on one rank ends the whole job. `timeout` is the seconds
    that a call may wait for other ranks: half an hour unless it is set.
    """
    global _world
    if _world is None:
        comm = world()
        end_job_on_uncaught_exception()
        _world = Communicator(comm, timeout=DEFAULT_TIMEOUT if timeout is None else timeout)
    elif timeout is not None:
        _world._transport.timeout = _checked_timeout(timeout)
    return _world
