"""Non-blocking calls, which go on while the caller computes."""

import math
import numbers
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Any, Generic, TypeVar

from hetps._comm.algorithms.collective import COLLECTIVES, KINDS
from hetps._comm.dispatcher import Dispatcher
from hetps._comm.transport.mpi import MpiTransport
from hetps._core.errors import HetpsError, PeerTimeoutError, suggest

T = TypeVar("T")

_OTHER_CALLS = ("all_reduce_many", "barrier")
_CALLS = (*COLLECTIVES, *_OTHER_CALLS, "recv")


class Handle(Generic[T]):
    """A non-blocking call in progress, as returned by `Communicator.nonblocking`.

    Do not modify the call's input, or use its output, until the call has finished.
    """

    def __init__(
        self, future: futures.Future[T], test: Callable[[], object], wait: Callable[[Any], object]
    ) -> None:
        self._future, self._test, self._wait = future, test, wait

    def done(self) -> bool:
        """Tests whether the call has finished, without waiting.

        Returns:
            `True` if it has succeeded or failed, so that `wait` will not block.
        """
        if not self._future.done():
            self._test()
        return self._future.done()

    def wait(self, timeout: float | None = None) -> T:
        """Waits for the call to finish. It may be called more than once.

        Args:
            timeout: The most seconds to wait. If they pass, the call goes on, and may be waited
                for again. Without it, only the communicator's timeout applies.

        Returns:
            What the blocking call would have returned.

        Raises:
            PeerTimeoutError: The call has not finished in time. The message names the ranks that
                it is waiting for.
            HetpsError: Whatever the blocking call would have raised, such as `MismatchError`.
        """
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise HetpsError(f"timeout must be a number of seconds from 0 up, not {timeout!r}")
        if not self._future.done():
            self._wait(None if timeout in (None, math.inf) else float(timeout))
        return self._future.result()


class NonBlocking:
    """Offers each collective of a communicator, and `recv`, in a form that returns a `Handle`.

    Blocking and non-blocking collectives run one after another, in the order of the calls.
    """

    def __init__(self, communicator: object, dispatcher: Dispatcher) -> None:
        self._communicator, self._dispatcher = communicator, _Starter(communicator, dispatcher)

    def __getattr__(self, name: str) -> Callable[..., Handle[Any]]:
        if name not in _CALLS:
            raise AttributeError(f"there is no non-blocking {name}. {suggest(name, _CALLS)}")
        if name in _OTHER_CALLS:
            return partial(self._dispatcher.start, name, getattr(self._communicator, name))
        # The communicator's own method sorts out the arguments, and passes them to the starter.
        return partial(getattr(type(self._communicator), name), self)

    def __dir__(self) -> list[str]:
        return list(_CALLS)


class _Starter:
    """Takes a communicator's calls as its `Dispatcher` does, but only starts them."""

    def __init__(self, communicator: object, dispatcher: Dispatcher) -> None:
        self._communicator, self._dispatcher, self.mailbox = communicator, dispatcher, self

    def shortcut(self, kind: int, *arguments: Any) -> Handle[Any]:
        return self._handle(KINDS[kind].name, self._dispatcher.start_collective(kind, *arguments))

    def call(self, kind: int, *arguments: Any, **keywords: Any) -> Handle[Any]:
        return self.start(KINDS[kind].name, self._dispatcher.call, kind, *arguments, **keywords)

    def start(self, name: str, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> Handle[T]:
        return self._handle(name, self._dispatcher.start(name, partial(call, *args, **kwargs)))

    def _handle(self, name: str, future: futures.Future[T]) -> Handle[T]:
        transport, needed = self._dispatcher.transport, [self._communicator]
        future.add_done_callback(lambda _: needed.clear())  # Until then it must not be dropped.

        return Handle(future, lambda: None, partial(wait_within, name, transport, future))

    def recv(self, source: Any, out: Any, tag: Any) -> Handle[Any]:
        dispatcher, mailbox = self._dispatcher, self._dispatcher.mailbox
        receive = mailbox.start_recv(source, out, tag, self._communicator)
        future: futures.Future[Any] = futures.Future()

        def test() -> None:
            try:
                if mailbox.has_come(receive):
                    future.set_result(mailbox.result(receive))
            except HetpsError as error:
                future.set_exception(error)

        def wait(timeout: float | None) -> None:
            try:
                mailbox.wait(receive, timeout)
            except PeerTimeoutError as error:
                if timeout is None:
                    dispatcher.fail("recv", error)
                raise PeerTimeoutError(f"in recv, {error}") from None
            test()

        return Handle(future, test, wait)


def wait_within(
    name: str, transport: MpiTransport, future: futures.Future[Any], seconds: float | None
) -> None:
    """Raises unless the collective that another thread runs on `transport` ends in time."""
    if seconds is None or futures.wait([future], seconds / 2).done:
        return
    transport.call_the_roll()
    if not futures.wait([future], seconds / 2).done:
        raise PeerTimeoutError(
            f"in {name}, rank {transport.rank} waited {seconds:g} s for {transport.holdup()}. The "
            "call goes on; wait for it again, or look for what holds them up."
        )
