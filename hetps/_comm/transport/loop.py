"""A small event loop for coroutines that await only transfers, each other and time.

asyncio cannot poll MPI or run on a virtual clock, and its task switch costs more than a
small message does. An exception in any task leaves `Loop.run` at once: a rank that has
failed must not carry on in part.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from typing import Any, Generic, TypeVar, cast

from greenlet import getcurrent, greenlet

T = TypeVar("T")


class Future(Generic[T]):
    """A value that arrives later."""

    __slots__ = ("_waiters", "done", "value")
    value: T

    def __init__(self) -> None:
        self.done = False
        self._waiters: list[_Task[Any]] = []

    def set(self, value: T) -> None:
        self.done, self.value = True, value
        for task in self._waiters:
            task.ready.append(task)
        self._waiters.clear()

    def __await__(self) -> Generator["Future[T]", None, T]:
        if not self.done:
            yield self
        return self.value


class _Task(Future[T]):
    """A coroutine that the loop runs, and the future of its result."""

    __slots__ = ("coroutine", "ready")

    def __init__(self, coroutine: Coroutine[Any, Any, T], ready: "deque[_Task[Any]]") -> None:
        super().__init__()
        self.coroutine, self.ready = coroutine, ready

    def step(self) -> None:
        try:
            self.coroutine.send(None)._waiters.append(self)
        except StopIteration as stop:
            self.set(cast(T, stop.value))


class Loop:
    """An event loop. It runs tasks until they all wait, and then calls `advance`.

    `advance(until)` returns once it has set some future, or the clock has reached `until`.
    """

    def __init__(self, now: Callable[[], float], advance: Callable[[float], None]) -> None:
        self.now, self._advance = now, advance
        self._ready: deque[_Task[Any]] = deque()
        self._timers: list[tuple[float, int, Future[None]]] = []
        self._order = itertools.count()

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        task = _Task(coroutine, self._ready)
        self._ready.append(task)
        return task

    async def gather(self, coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        """Runs the coroutines side by side."""
        tasks = [self.spawn(coroutine) for coroutine in coroutines]
        return [await task for task in tasks]

    def sleep_until(self, time: float) -> Future[None]:
        """Waits for `time`, and in any case until the messages at hand have been dealt with."""
        timer: Future[None] = Future()
        heapq.heappush(self._timers, (time, next(self._order), timer))
        return timer

    def block_on(self, awaitable: Awaitable[object]) -> None:
        """Waits, in a plain function. Within `run_blocking`, other tasks go on meanwhile."""
        if isinstance(current := getcurrent(), _Blocking):
            current.parent.switch(awaitable)
        else:
            self.run(wait_all([awaitable]))

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        main, ready, timers = self.spawn(coroutine), self._ready, self._timers
        while True:
            while ready:
                ready.popleft().step()
            if main.done:
                return main.value
            self._wake(timers[0][0] if timers else math.inf)

    def catch_up(self) -> None:
        """Runs the tasks as far as they can go without waiting."""
        self._wake(0)
        while self._ready:
            while self._ready:
                self._ready.popleft().step()
            self._wake(0)

    def _wake(self, until: float) -> None:
        self._advance(until)
        if not self._ready and self._timers and self._timers[0][0] <= self.now():
            heapq.heappop(self._timers)[2].set(None)


class _Blocking(greenlet):  # type: ignore[misc]
    """The stack of a function that `run_blocking` runs."""


async def run_blocking(
    work: Callable[[], T], resume: Callable[[Callable[[], Any]], Awaitable[Any]] | None = None
) -> T:
    """Runs a plain function that calls `Loop.block_on`, as if it were a coroutine.

    Each stretch of it between two waits goes through `resume`, if that is given.
    """
    stack = _Blocking(work)
    stack.gr_context = getcurrent().gr_context  # NumPy keeps its error settings there.
    while True:
        result = await resume(stack.switch) if resume else stack.switch()
        if stack.dead:
            return cast(T, result)
        await result


async def wait_all(awaitables: Iterable[Awaitable[object]]) -> None:
    for awaitable in awaitables:
        await awaitable


class Signal:
    """Wakes the tasks that wait for some state to change."""

    def __init__(self) -> None:
        self._next: Future[None] = Future()

    def notify(self) -> None:
        current, self._next = self._next, Future()
        current.set(None)

    def wait(self) -> Future[None]:
        return self._next

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._next


class Queue(Generic[T]):
    """Hands items from one task to another, in order."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._changed = Signal()

    def put(self, item: T) -> None:
        self._items.append(item)
        self._changed.notify()

    async def get(self) -> T:
        await self._changed.until(self._items.__len__)
        return self._items.popleft()
