"""Collectives that run on a thread, and on a communicator of their own, while the caller works."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from hetps._collectives.collective import COLLECTIVES
from hetps._devices.cuda import current_streams
from hetps._errors import HetpsError, suggest
from hetps._transport.world import allows_threads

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

    They run one after another, so all ranks must start them in the same order.
    """

    def __init__(self, make_communicator: Callable[[], object]) -> None:
        self._make_communicator = make_communicator
        self._communicator: object = None
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="hetps")

    def __getattr__(self, name: str) -> Callable[..., Handle[Any]]:
        if name not in _CALLS:
            raise AttributeError(f"there is no non-blocking {name}. {suggest(name, _CALLS)}")

        def start(*arguments: Any, **keywords: Any) -> Handle[Any]:
            on_callers_streams = current_streams()

            def run() -> Any:
                with on_callers_streams():
                    self._communicator = self._communicator or self._make_communicator()
                    return getattr(self._communicator, name)(*arguments, **keywords)

            if allows_threads():
                return Handle(self._thread.submit(run))
            finished: Future[Any] = Future()
            try:
                finished.set_result(run())
            except HetpsError as error:
                finished.set_exception(error)
            return Handle(finished)

        return start

    def __dir__(self) -> list[str]:
        return list(_CALLS)
