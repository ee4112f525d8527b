"""Non-blocking collectives, which run on a background thread while the caller computes."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from hetps._comm.algorithms.collective import COLLECTIVES
from hetps._comm.dispatcher import Dispatcher
from hetps._core.errors import suggest

T = TypeVar("T")

_CALLS = (*COLLECTIVES, "all_reduce_many", "barrier")


class Handle(Generic[T]):
    """A non-blocking collective in progress, as returned by `Communicator.nonblocking`.

    Do not modify the call's input, or use its output, until the call has finished.
    """

    def __init__(self, future: Future[T]) -> None:
        self._future = future

    def done(self) -> bool:
        """Tests whether the call has finished, without waiting.

        Returns:
            `True` if it has succeeded or failed, so that `wait` will not block.
        """
        return self._future.done()

    def wait(self) -> T:
        """Waits for the call to finish. It may be called more than once.

        Returns:
            What the blocking call would have returned.

        Raises:
            HetpsError: Whatever the blocking call would have raised, such as `MismatchError`.
        """
        return self._future.result()


class NonBlocking:
    """Offers each collective of a communicator in a form that returns a `Handle` at once.

    Blocking and non-blocking collectives run one after another, in the order of the calls.
    """

    def __init__(self, communicator: object, dispatcher: Dispatcher) -> None:
        self._communicator, self._dispatcher = communicator, dispatcher

    def __getattr__(self, name: str) -> Callable[..., Handle[Any]]:
        if name not in _CALLS:
            raise AttributeError(f"there is no non-blocking {name}. {suggest(name, _CALLS)}")
        blocking = getattr(self._communicator, name)

        def start(*arguments: Any, **keywords: Any) -> Handle[Any]:
            return Handle(self._dispatcher.start(name, lambda: blocking(*arguments, **keywords)))

        return start

    def __dir__(self) -> list[str]:
        return list(_CALLS)
