"""Collectives that run on a thread while the caller works."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from hetps._comm.algorithms.collective import COLLECTIVES
from hetps._comm.dispatcher import Dispatcher
from hetps._core.errors import suggest

T = TypeVar("T")

_CALLS = (*COLLECTIVES, "all_reduce_many", "barrier")


class Handle(Generic[T]):
    """A collective that is under way. Leave its arrays alone until it is done."""

    def __init__(self, future: Future[T]) -> None:
        self._future = future

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> T:
        """Returns what the blocking call would have returned, or raises what it would have."""
        return self._future.result()


class NonBlocking:
    """Has each collective of a communicator, with the same arguments, returning a `Handle`.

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
