"""The public collectives."""

import math
import numbers
import weakref
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from hetps._comm import fusion, lifetimes
from hetps._comm.call import Call
from hetps._comm.dispatcher import Dispatcher
from hetps._comm.nonblocking import NonBlocking
from hetps._comm.operands import builtin, checked_rank, form_of, view_out, writable_view
from hetps._comm.transport import departures
from hetps._comm.transport.base import Topic
from hetps._comm.transport.channel import Channel
from hetps._comm.transport.mpi import MpiTransport
from hetps._comm.transport.world import join_job, load_mpi, world
from hetps._core.devices import (
    HOST,
    Array,
    as_tensor,
    device_of,
    gpu,
    is_tensor,
    on_gpu,
    to_host,
    view,
)
from hetps._core.errors import HetpsError

if TYPE_CHECKING:
    from mpi4py import MPI

DEFAULT_TIMEOUT = 1800.0

_ALL_REDUCE, _REDUCE, _REDUCE_SCATTER, _BROADCAST, _SCATTER, _GATHER, _ALL_GATHER, _ALL_TO_ALL = (
    range(8)
)
_BARRIER, _SPLIT, _CLOSE = Call("barrier()"), Call("split()"), Call("close()")


class Communicator:
    """Collectives among the ranks of an mpi4py communicator, all of which must construct it.

    `x` is a NumPy or CuPy array or a PyTorch tensor, of any numeric dtype and layout, and is never
    changed unless `out` names it. The result is of the same kind, and is written to `out` if that
    is given. `op` is sum, prod, mean, min, max, lor, land, lxor, bor, band or bxor. Arrays are cut
    along axis 0 as `numpy.array_split` cuts.

    Ranks that disagree on a call all get `MismatchError`. A call that has waited `timeout`
    seconds raises `PeerTimeoutError`. One thread at a time may use a communicator.

    `close`, or leaving a `with` block, frees it. So does dropping it on every rank, a little later.
    """

    def __init__(self, comm: "MPI.Intracomm", *, timeout: float = DEFAULT_TIMEOUT) -> None:
        if not isinstance(comm, load_mpi().Intracomm) or not comm:
            raise HetpsError(
                f"expected an mpi4py intracommunicator that this rank is in, not {comm!r}; "
                "hetps.init() gives all ranks"
            )
        self._dispatcher = dispatcher = Dispatcher(MpiTransport(comm, _checked_timeout(timeout)))
        lifetimes.register(dispatcher)
        self._drop = weakref.finalize(self, lifetimes.drop, dispatcher)
        self._drop.atexit = False
        lifetimes.close_dropped(dispatcher, "Communicator")

    def close(self) -> None:
        """Frees the communicator. Every rank calls it; a second call does nothing.

        Messages that were sent and not received are discarded.
        """
        self._dispatcher.background.wait()
        if self._dispatcher.unusable:
            self._drop()  # The ranks are out of step, so they cannot meet here.
            return
        self._dispatcher.insist(_CLOSE, "close")
        self._drop.detach()
        self._dispatcher.guard("close", lifetimes.close, self._dispatcher)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an exception the others may never come, and waiting would hold back its traceback.
        if kind is None:
            self.close()

    @property
    def nonblocking(self) -> NonBlocking:
        """The same collectives, returning a `Handle` at once: `comm.nonblocking.all_reduce(x)`."""
        return NonBlocking(self, self._dispatcher)

    @property
    def rank(self) -> int:
        return self._dispatcher.team.rank

    @property
    def size(self) -> int:
        return self._dispatcher.team.size

    def __repr__(self) -> str:
        handshake = self._dispatcher.handshake.description
        return f"<hetps.Communicator: rank {self.rank} of {self.size}, {handshake}>"

    def all_reduce(self, x: Any, op: str = "sum", out: Any = None, algorithm: str = "auto") -> Any:
        """Every rank's `x` combined, element by element. All ranks get the same bits."""
        return self._dispatcher.shortcut(_ALL_REDUCE, x, op, 0, out, algorithm)

    def reduce(
        self, x: Any, op: str = "sum", root: int = 0, out: Any = None, algorithm: str = "auto"
    ) -> Any:
        """Every rank's `x` combined on the root, and None elsewhere."""
        return self._dispatcher.shortcut(_REDUCE, x, op, root, out, algorithm)

    def reduce_scatter(
        self, x: Any, op: str = "sum", out: Any = None, algorithm: str = "auto"
    ) -> Any:
        """This rank's piece of every rank's `x` combined."""
        return self._dispatcher.shortcut(_REDUCE_SCATTER, x, op, 0, out, algorithm)

    def broadcast(self, x: Any, root: int = 0, out: Any = None, algorithm: str = "auto") -> Any:
        """The root's `x`. Other ranks may pass None."""
        return self._dispatcher.shortcut(_BROADCAST, x, None, root, out, algorithm)

    def scatter(self, x: Any, root: int = 0, out: Any = None, algorithm: str = "auto") -> Any:
        """This rank's piece of the root's `x`. Other ranks may pass None."""
        return self._dispatcher.shortcut(_SCATTER, x, None, root, out, algorithm)

    def gather(self, x: Any, root: int = 0, out: Any = None, algorithm: str = "auto") -> Any:
        """All ranks' arrays, of any lengths, joined on the root, and None elsewhere."""
        return self._dispatcher.shortcut(_GATHER, x, None, root, out, algorithm)

    def all_gather(self, x: Any, out: Any = None, algorithm: str = "auto") -> Any:
        """All ranks' arrays, of any lengths, joined."""
        return self._dispatcher.shortcut(_ALL_GATHER, x, None, 0, out, algorithm)

    def all_to_all(
        self,
        x: Any,
        split_axis: int = 0,
        concat_axis: int = 0,
        out: Any = None,
        algorithm: str = "auto",
    ) -> Any:
        """Piece `rank` of every rank's `x`, cut on `split_axis` and joined on `concat_axis`."""
        if split_axis == 0 == concat_axis:
            return self._dispatcher.shortcut(_ALL_TO_ALL, x, None, 0, out, algorithm)
        return self._dispatcher.call(
            _ALL_TO_ALL, x, None, 0, out, algorithm, axes=(split_axis, concat_axis)
        )

    def all_reduce_many(
        self,
        arrays: Any,
        op: str = "sum",
        out: Any = None,
        algorithm: str = "auto",
        bucket_bytes: int = 1 << 20,
    ) -> Any:
        """`all_reduce` of each array in a list or dict. Small ones share calls, in buckets."""
        return fusion.all_reduce_many(
            self._dispatcher,
            lambda x, into: self.all_reduce(x, op, into, algorithm),
            arrays,
            op,
            out,
            bucket_bytes,
        )

    def barrier(self, algorithm: str = "auto") -> None:
        """Returns once every rank has called it."""
        problem = f"a barrier has only the algorithm 'auto', not {algorithm!r}"
        self._dispatcher.insist(
            _BARRIER if algorithm == "auto" else Call("barrier", problem=problem), "barrier"
        )

    def split(self, color: int | str | None) -> "Communicator | None":
        """A communicator of the ranks with the same `color`, in their order. None joins none."""
        color = int(color) if isinstance(color, numbers.Integral | np.bool_) else builtin(color)
        problem = f"color must be a whole number, text or None, not {type(color).__name__}"
        fine = isinstance(color, int | str | None)
        self._dispatcher.insist(_SPLIT if fine else Call("split", problem=problem), "split")
        colors, transport = (
            self._dispatcher.share("split", repr(color), str),
            self._dispatcher.transport,
        )
        lifetimes.close_dropped(self._dispatcher, "split")
        part = transport.split(colors.index(repr(color)))
        try:
            return None if color is None else Communicator(part, timeout=transport.timeout)
        finally:
            part.Free()

    def send(self, x: Any, dest: int) -> None:
        """Sends a copy of `x`, and returns without waiting for the `recv`."""
        channel, array = self._channel(dest), view(x)
        copy = to_host(array) if on_gpu(array) else np.array(array, order="C")
        self._dispatcher.guard("send", channel.send, (is_tensor(x), on_gpu(array)), copy)
        self._dispatcher.point_to_point.poll()

    def recv(self, source: int, out: Any = None) -> Any:
        """The next array or tensor that `source` sent here.

        If `out` does not fit, the error has the array that arrived as its attribute `received`.
        """
        channel, target = self._channel(source), None if out is None else writable_view(out)

        def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
            fits = target is not None and (target.shape, target.dtype) == (shape, dtype)
            if target is not None and fits and target.flags.c_contiguous and not on_gpu(target):
                return target
            return np.empty(shape, dtype)

        transport = self._dispatcher.point_to_point
        transport.timeout = self._dispatcher.transport.timeout
        (was_tensor, was_on_gpu), (array,) = self._dispatcher.guard(
            "recv", lambda: transport.loop.run(channel.receive(allocate))
        )
        if array is target:
            return out
        try:
            gpus = self._dispatcher.gpus
            usual = (gpus.device if gpus else gpu()) if was_on_gpu and out is None else HOST
            device = usual if target is None else device_of(target)
            with device.current():
                result = device.put(array)
                if out is not None:
                    view_out(out, form_of(result))[...] = result
                device.finish()
        except HetpsError as error:
            error.received = array  # type: ignore[attr-defined]
            raise
        return out if out is not None else as_tensor(result) if was_tensor else result

    def _channel(self, peer: int) -> Channel[tuple[bool, bool]]:
        transport = self._dispatcher.point_to_point
        return Channel(
            transport, checked_rank(peer, self.size), Topic.USER, incoming=tuple[bool, bool]
        )


def _checked_timeout(timeout: float) -> float:
    if not isinstance(timeout, numbers.Real) or math.isnan(timeout) or timeout <= 0:
        raise HetpsError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    return float(timeout)


_world: Communicator | None = None


def init(*, timeout: float | None = None) -> Communicator:
    """Starts MPI, and returns the communicator of all ranks; later calls return the same one.

    From here on an uncaught exception on one rank ends the whole job. `timeout` is the seconds
    that a call may wait for other ranks: half an hour unless it is set. If the communicator has
    been closed, every rank must call this, and gets a new one.
    """
    global _world
    if _world is None:
        comm = join_job()
        _world = Communicator(comm, timeout=DEFAULT_TIMEOUT if timeout is None else timeout)
        departures.watch(_world._dispatcher.transport.duplicate(comm))
        return _world
    seconds = _world._dispatcher.transport.timeout if timeout is None else _checked_timeout(timeout)
    if not _world._drop.alive:
        _world = Communicator(world(), timeout=seconds)
    _world._dispatcher.transport.timeout = seconds
    return _world
