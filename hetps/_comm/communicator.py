"""`Communicator` and `init`: the public interface to the collectives."""

import math
import numbers
import weakref
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from hetps._comm import fusion, lifetimes
from hetps._comm.call import Call
from hetps._comm.dispatcher import Dispatcher
from hetps._comm.nonblocking import NonBlocking
from hetps._comm.operands import builtin
from hetps._comm.transport import departures
from hetps._comm.transport.mpi import MpiTransport
from hetps._comm.transport.world import join_job, load_mpi, world
from hetps._core.devices import Array
from hetps._core.errors import HetpsError

if TYPE_CHECKING:
    from mpi4py import MPI

DEFAULT_TIMEOUT = 1800.0

# Indices into `KINDS`.
_ALL_REDUCE, _REDUCE, _REDUCE_SCATTER, _BROADCAST, _SCATTER = range(5)
_GATHER, _ALL_GATHER, _ALL_TO_ALL, _SCAN, _EXSCAN = range(5, 10)
_WHOLE = (numbers.Integral, np.bool_)
_BARRIER, _SPLIT, _CLOSE = Call("barrier()"), Call("split()"), Call("close()")


class Communicator:
    """Runs collectives among the ranks of an mpi4py communicator.

    `hetps.init()` returns the communicator of all ranks. To use other ranks, construct one on
    every rank of `comm`. All ranks must call its collectives in the same order, and only one
    thread at a time may use it. It is a context manager that calls `close` at the end of the
    block, unless the block raises.

    The collectives share these conventions:

    - `x` is a NumPy array, a CuPy array or a PyTorch tensor, of any numeric or boolean dtype,
      shape and strides. The result is the same kind of array, with the same device and dtype.
      A Python number can be reduced, broadcast and sent, and comes back as one.
    - `out` receives the result and is returned. It must have the result's shape, dtype and
      device, and it may overlap `x`. No other array is ever modified.
    - `op` is `"sum"`, `"prod"`, `"mean"` (or `"avg"`), `"min"`, `"max"`, the logical `"lor"`,
      `"land"` and `"lxor"`, the bitwise `"bor"`, `"band"` and `"bxor"`, or mpi4py's `MPI.SUM` and
      its like. The mean of integers and bitwise operations on floats are refused. 16-bit floats
      are accumulated in float32.
    - `algorithm` is `"auto"`, a built-in name such as `"ring"`, or a name that was given to
      `register_algorithm`.
    - An array is split into one piece per rank along axis 0, as `numpy.array_split` splits it,
      unless `counts` gives the number of rows in each piece.

    Args:
        comm: An mpi4py intracommunicator that contains this rank.
        timeout: How many seconds a call may wait for other ranks.

    Raises:
        HetpsError: `comm` is not such a communicator, or `timeout` is not above 0.
        PeerTimeoutError: A rank did not arrive in time.
    """

    def __init__(self, comm: "MPI.Intracomm", *, timeout: float = DEFAULT_TIMEOUT) -> None:
        if not isinstance(comm, load_mpi().Intracomm) or not comm:
            raise HetpsError(
                f"expected an mpi4py intracommunicator that this rank is in, not {comm!r}; "
                "hetps.init() gives all ranks"
            )
        self._dispatcher = dispatcher = Dispatcher(MpiTransport(comm, checked_timeout(timeout)))
        lifetimes.register(dispatcher)
        self._drop = weakref.finalize(self, lifetimes.drop, dispatcher)
        self._drop.atexit = False
        lifetimes.close_dropped(dispatcher, "Communicator")

    def close(self) -> None:
        """Frees the communicator's shared memory and its MPI and NCCL communicators.

        Every rank must call it, and a second call does nothing. It waits for this rank's
        non-blocking and stream-ordered calls, and discards messages that nobody received. Closing
        is optional: a communicator that all its ranks have dropped is closed later.

        Raises:
            MismatchError: Another rank made a different call.
            PeerTimeoutError: A rank did not arrive in time.
        """
        self._dispatcher.background.wait()
        if self._dispatcher.unusable:
            self._drop()  # The ranks are out of step, so they cannot meet here.
            return
        self._dispatcher.wait_for_gpu("close")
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
        """The non-blocking form of `recv` and of every collective: `comm.nonblocking.barrier()`.

        Each takes the arguments of the blocking method, and returns a `Handle` at once. All ranks
        must use the same form of a collective. `send` needs no such form, since it never waits.
        """
        return NonBlocking(self, self._dispatcher)

    def stream_ordered(self) -> AbstractContextManager[None]:
        """A context in which collectives on GPU arrays do not wait for the GPU, as NCCL's do not.

        Within `with comm.stream_ordered():`, a collective returns once the ranks have agreed on
        it and it is queued on the current stream. Later work on that stream, CuPy's or PyTorch's,
        sees the result. Other streams must first wait for that one. An algorithm that the host
        drives still blocks.

        If a queued collective times out, the next one, `barrier` or `close` raises the error.

        Returns:
            The context manager. Leaving it does not wait either; `barrier` does.
        """
        return self._dispatcher.ordering(by_stream=True)

    @property
    def rank(self) -> int:
        """This process's rank in the communicator, from 0."""
        return self._dispatcher.team.rank

    @property
    def size(self) -> int:
        """The number of ranks in the communicator."""
        return self._dispatcher.team.size

    def __repr__(self) -> str:
        handshake = self._dispatcher.handshake.description
        return f"<hetps.Communicator: rank {self.rank} of {self.size}, {handshake}>"

    def all_reduce(self, x: Any, op: Any = "sum", out: Any = None, algorithm: str = "auto") -> Any:
        """Reduces the arrays of all ranks element by element, and gives every rank the result.

        Args:
            x: This rank's array. Its shape and dtype must be the same on every rank.
            op: The reduction, such as `"sum"`, `"mean"` or `"max"`.
            out: An array for the result. Pass `x` itself to reduce in place.
            algorithm: The name of an algorithm, or `"auto"`.

        Returns:
            The reduced array, which has the same bits on every rank.

        Raises:
            MismatchError: The ranks made different calls.
            PeerTimeoutError: A rank did not arrive in time.
            HetpsError: An argument is invalid.
        """
        return self._dispatcher.shortcut(_ALL_REDUCE, x, op, 0, out, algorithm)

    def reduce(
        self, x: Any, op: Any = "sum", root: int = 0, out: Any = None, algorithm: str = "auto"
    ) -> Any:
        """Reduces the arrays of all ranks element by element, and gives the root the result.

        Args:
            x: This rank's array. Its shape and dtype must be the same on every rank.
            op: The reduction, such as `"sum"`, `"mean"` or `"max"`.
            root: The rank that gets the result.
            out: An array for the result. Ranks other than the root ignore it.
            algorithm: The name of an algorithm, or `"auto"`.

        Returns:
            The reduced array on the root, and `None` on the other ranks.

        Raises:
            MismatchError: The ranks made different calls.
            PeerTimeoutError: A rank did not arrive in time.
            HetpsError: An argument is invalid.
        """
        return self._dispatcher.shortcut(_REDUCE, x, op, root, out, algorithm)

    def reduce_scatter(
        self, x: Any, op: Any = "sum", out: Any = None, algorithm: str = "auto", counts: Any = None
    ) -> Any:
        """Reduces the arrays of all ranks, and gives each rank one piece of the result.

        Args:
            x: This rank's array. Its shape and dtype must be the same on every rank.
            op: The reduction, such as `"sum"`, `"mean"` or `"max"`.
            out: An array for this rank's piece.
            algorithm: The name of an algorithm, or `"auto"`.
            counts: How many rows go to each rank. It must be the same on every rank.

        Returns:
            Piece number `rank` of the reduced array, split along axis 0.

        Raises:
            MismatchError: The ranks made different calls.
            PeerTimeoutError: A rank did not arrive in time.
            HetpsError: An argument is invalid.
        """
        if counts is None:
            return self._dispatcher.shortcut(_REDUCE_SCATTER, x, op, 0, out, algorithm)
        return self._dispatcher.call(_REDUCE_SCATTER, x, op, 0, out, algorithm, counts=counts)

    def scan(self, x: Any, op: Any = "sum", out: Any = None, algorithm: str = "auto") -> Any:
        """Reduces the arrays of ranks 0 to this one, element by element.

        Args:
            x: This rank's array. Its shape and dtype must be the same on every rank.
            op: The reduction, such as `"sum"`, `"mean"` or `"max"`.
            out: An array for the result. Pass `x` itself to reduce in place.
            algorithm: The name of an algorithm, or `"auto"`.

        Returns:
            The reduction over ranks 0 to `rank`.

        Raises:
            MismatchError: The ranks made different calls.
            PeerTimeoutError: A rank did not arrive in time.
            HetpsError: An argument is invalid.
        """
        return self._dispatcher.shortcut(_SCAN, x, op, 0, out, algorithm)

    def exscan(self, x: Any, op: Any = "sum", out: Any = None, algorithm: str = "auto") -> Any:
        """Reduces the arrays of the ranks before this one, element by element.

        Args:
            x: This rank's array. Its shape and dtype must be the same on every rank.
            op: The reduction, such as `"sum"`, `"mean"` or `"max"`.
            out: An array for the result. Rank 0 ignores it.
            algorithm: The name of an algorithm, or `"auto"`.

        Returns:
            The reduction over ranks 0 to `rank - 1`, and `None` on rank 0.

        Raises:
            MismatchError: The ranks made different calls.
            PeerTimeoutError: A rank did not arrive in time.
            HetpsError: An argument is invalid.
        """
        return self._dispatcher.shortcut(_EXSCAN, x, op, 0, out, algorithm)

    def broadcast(self, x: Any, root: int = 0, out: Any = None, algorithm: str = "auto") -> Any:
        """Copies the root's array to every rank.

        Args:
            x: On the root, the array to send. Other ranks pass `None`, or an array of the same
                shape and dtype.
            root: The rank that sends.
            out: An array for the result. Pass `x` itself to overwrite it, as MPI does.
            algorithm: The name of an algorithm, or `"auto"`.

        Returns:
            An array with the root's values.

        Raises:
            MismatchError: The ranks made different calls.
            PeerTimeoutError: A rank did not arrive in time.
            HetpsError: An argument is invalid.
        """
        return self._dispatcher.shortcut(_BROADCAST, x, None, root, out, algorithm)

    def scatter(
        self, x: Any, root: int = 0, out: Any = None, algorithm: str = "auto", counts: Any = None
    ) -> Any:
        """Splits the root's array, and gives each rank one piece.

        Args:
            x: On the root, the array to split. Other ranks pass `None`, or an array of the same
                shape and dtype.
            root: The rank that sends.
            out: An array for this rank's piece.
            algorithm: The name of an algorithm, or `"auto"`.
            counts: How many rows go to each rank. Other ranks than the root may leave it out.

        Returns:
            Piece number `rank` of the root's array, split along axis 0.

        Raises:
            MismatchError: The ranks made different calls.
            PeerTimeoutError: A rank did not arrive in time.
            HetpsError: An argument is invalid.
        """
        if counts is None:
            return self._dispatcher.shortcut(_SCATTER, x, None, root, out, algorithm)
        return self._dispatcher.call(_SCATTER, x, None, root, out, algorithm, counts=counts)

    def gather(self, x: Any, root: int = 0, out: Any = None, algorithm: str = "auto") -> Any:
        """Concatenates the arrays of all ranks on the root.

        Args:
            x: This rank's array. Only its length along axis 0 may differ between ranks.
            root: The rank that gets the result.
            out: An array for the result. Ranks other than the root ignore it.
            algorithm: The name of an algorithm, or `"auto"`.

        Returns:
            On the root, the arrays concatenated along axis 0 in rank order. Elsewhere, `None`.

        Raises:
            MismatchError: The ranks made different calls.
            PeerTimeoutError: A rank did not arrive in time.
            HetpsError: An argument is invalid.
        """
        return self._dispatcher.shortcut(_GATHER, x, None, root, out, algorithm)

    def all_gather(self, x: Any, out: Any = None, algorithm: str = "auto") -> Any:
        """Concatenates the arrays of all ranks, and gives every rank the result.

        Args:
            x: This rank's array. Only its length along axis 0 may differ between ranks.
            out: An array for the result.
            algorithm: The name of an algorithm, or `"auto"`.

        Returns:
            The arrays concatenated along axis 0 in rank order.

        Raises:
            MismatchError: The ranks made different calls.
            PeerTimeoutError: A rank did not arrive in time.
            HetpsError: An argument is invalid.
        """
        return self._dispatcher.shortcut(_ALL_GATHER, x, None, 0, out, algorithm)

    def all_to_all(
        self,
        x: Any,
        split_axis: int = 0,
        concat_axis: int = 0,
        out: Any = None,
        algorithm: str = "auto",
        counts: Any = None,
    ) -> Any:
        """Splits every rank's array, and sends piece j of each to rank j.

        Args:
            x: This rank's array. Only its length along `concat_axis` may differ between ranks.
            split_axis: The axis along which `x` is split into one piece per rank.
            concat_axis: The axis along which the pieces that arrive are concatenated.
            out: An array for the result.
            algorithm: The name of an algorithm, or `"auto"`.
            counts: How many rows of `x` go to each rank. Each rank gives its own.

        Returns:
            Piece number `rank` of every rank's array, concatenated in rank order.

        Raises:
            MismatchError: The ranks made different calls.
            PeerTimeoutError: A rank did not arrive in time.
            HetpsError: An argument is invalid.
        """
        if split_axis == 0 == concat_axis and counts is None:
            return self._dispatcher.shortcut(_ALL_TO_ALL, x, None, 0, out, algorithm)
        axes = (split_axis, concat_axis)
        return self._dispatcher.call(_ALL_TO_ALL, x, None, 0, out, algorithm, False, axes, counts)

    def all_reduce_many(
        self,
        arrays: Any,
        op: Any = "sum",
        out: Any = None,
        algorithm: str = "auto",
        bucket_bytes: int = 1 << 20,
    ) -> Any:
        """All-reduces several arrays, such as a model's gradients, in as few calls as it can.

        Small arrays of one dtype and device are packed into buckets, and each bucket is one call.

        Args:
            arrays: A list or dict of arrays, with the same keys, shapes and dtypes on every rank.
            op: The reduction, such as `"sum"`, `"mean"` or `"max"`.
            out: A list or dict of arrays for the results. Pass `arrays` itself to reduce in
                place. An array that appears twice, such as a tied weight, is then reduced once,
                and must be tied on every rank. Outputs may not overlap in any other way.
            algorithm: The name of an algorithm, or `"auto"`.
            bucket_bytes: The size of a bucket. An array larger than a sixteenth of this is
                reduced in a call of its own.

        Returns:
            The reduced arrays, as a list or a dict like `arrays`.

        Raises:
            MismatchError: The ranks made different calls.
            PeerTimeoutError: A rank did not arrive in time.
            HetpsError: An argument is invalid.
        """

        def reduce(x: Array, into: Array) -> None:
            self.all_reduce(x, op, into, algorithm)

        return fusion.all_reduce_many(self._dispatcher, reduce, arrays, op, out, bucket_bytes)

    def barrier(self, algorithm: str = "auto") -> None:
        """Waits for this rank's earlier collectives, and until every rank has called it.

        Args:
            algorithm: Must be `"auto"`, since a barrier has only one algorithm.

        Raises:
            MismatchError: The ranks made different calls.
            PeerTimeoutError: A rank did not arrive in time.
            HetpsError: An argument is invalid.
        """
        problem = f"a barrier has only the algorithm 'auto', not {algorithm!r}"
        call = _BARRIER if algorithm == "auto" else Call("barrier", problem=problem)
        self._dispatcher.wait_for_gpu("barrier")
        self._dispatcher.insist(call, "barrier")

    def split(self, color: int | str | None, key: int | None = None) -> "Communicator | None":
        """Divides the ranks into groups, as `MPI_Comm_split` does. Every rank must call it.

        Args:
            color: Ranks that pass the same integer or string form a group. A rank that passes
                `None` joins no group.
            key: The ranks of a group are ordered by this integer, and by their ranks here where it
                is equal. `None` counts as 0.

        Returns:
            The communicator of this rank's group, or `None` if `color` is `None`.

        Raises:
            MismatchError: The ranks made different calls.
            PeerTimeoutError: A rank did not arrive in time.
            HetpsError: An argument is invalid.
        """
        color, key = (int(n) if isinstance(n, _WHOLE) else builtin(n) for n in (color, key))
        call = _SPLIT
        if not isinstance(color, int | str | None):
            problem = f"color must be a whole number, text or None, not {type(color).__name__}"
            call = Call("split", problem=problem)
        elif not isinstance(key, int | None):
            call = Call("split", problem=f"key must be a whole number, not {type(key).__name__}")
        self._dispatcher.insist(call, "split")
        # As text, since MPI's colors and keys are C's ints, and Python's have no limit.
        shared = self._dispatcher.share("split", (repr(color), hex(key or 0)), tuple[str, str])
        order = sorted(range(self.size), key=lambda rank: int(shared[rank][1], 16))
        transport = self._dispatcher.transport
        lifetimes.close_dropped(self._dispatcher, "split")
        part = transport.split(
            [each for each, _ in shared].index(repr(color)), order.index(self.rank)
        )
        try:
            return None if color is None else Communicator(part, timeout=transport.timeout)
        finally:
            part.Free()

    def send(self, x: Any, dest: int, tag: int = 0) -> None:
        """Sends a copy of an array to one rank, without waiting for that rank's `recv`.

        Args:
            x: The array, tensor or number to send. It may be changed as soon as the call returns.
            dest: The rank that receives it.
            tag: Any whole number from 0 up. Messages to one rank with one tag arrive in order.

        Raises:
            HetpsError: `x` is not an array, there is no rank `dest`, or the tag is invalid.
        """
        self._dispatcher.mailbox.send(x, dest, tag)

    def recv(self, source: int | None, out: Any = None, tag: int = 0) -> Any:
        """Waits for the next array that a rank sent to this one. Its shape need not be known.

        Args:
            source: The rank that sends it, or `None` for any rank.
            out: An array to receive into, with the shape and dtype of the message.
            tag: The tag that it was sent with.

        Returns:
            `out` if it is given, and otherwise a new array of the kind that was sent. If `source`
            is `None`, a pair of that and the rank that sent it.

        Raises:
            PeerTimeoutError: No message arrived in time.
            HetpsError: There is no rank `source`, or `out` does not fit the message. In that
                case the message is not lost: it is the error's attribute `received`.
        """
        return self._dispatcher.mailbox.recv(source, out, tag)

    def sendrecv(self, x: Any, dest: int, source: int | None, out: Any = None, tag: int = 0) -> Any:
        """Sends an array to one rank, and receives one. For long arrays it saves `send`'s copy.

        Args:
            x: The array, tensor or number to send.
            dest: The rank that receives it.
            source: The rank to receive from, or `None` for any rank.
            out: An array to receive into. It may be `x`.
            tag: The tag of both messages.

        Returns:
            What `recv` returns.

        Raises:
            PeerTimeoutError: No message arrived in time.
            HetpsError: As for `send` and `recv`.
        """
        return self._dispatcher.mailbox.sendrecv(x, dest, source, out, tag)


def checked_timeout(timeout: float) -> float:
    if not isinstance(timeout, numbers.Real) or math.isnan(timeout) or timeout <= 0:
        raise HetpsError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    return float(timeout)


_world: Communicator | None = None


def init(*, timeout: float | None = None) -> Communicator:
    """Starts MPI, and returns the communicator of all ranks. Call it on every rank.

    From then on, an uncaught exception on one rank ends the whole job, so that the others do not
    wait for it.

    Args:
        timeout: How many seconds a call may wait for other ranks. It is 1,800 at first, and a
            later call that gives a value changes it.

    Returns:
        The same communicator on every call. If that one has been closed, every rank must call
        `init` again, and gets a new one.

    Raises:
        HetpsError: No MPI library was found, the launcher belongs to a different MPI, or
            `timeout` is not above 0.
        PeerTimeoutError: A rank did not arrive in time.
    """
    global _world
    if _world is None:
        comm = join_job()
        _world = Communicator(comm, timeout=DEFAULT_TIMEOUT if timeout is None else timeout)
        departures.watch(_world._dispatcher.transport.duplicate(comm))
        return _world
    seconds = _world._dispatcher.transport.timeout if timeout is None else checked_timeout(timeout)
    if not _world._drop.alive:
        _world = Communicator(world(), timeout=seconds)
    _world._dispatcher.transport.timeout = seconds
    return _world
