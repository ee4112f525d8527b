"""The interface of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from hetps._comm.algorithms.task import Task
from hetps._core.devices import Array
from hetps._core.errors import HetpsError

Operation = Callable[[Array, Array], Coroutine[Any, Any, None]]
"""Runs one collective from the flat array `x` into `out`. It may be used many times."""


class Launch(NamedTuple):
    """A collective that can be put on the current CUDA stream, without waiting for the GPU."""

    backend: "Backend"
    queue: Callable[[Array, Array], object]


class Backend(ABC):
    """Something that runs collectives, such as hetps's plans or NCCL.

    Its answers depend only on what the ranks agree on, so all of them choose the same backend.
    """

    on_host = False
    """Whether GPU buffers must first be copied to the host."""

    def obstacle(self, task: Task) -> str | None:
        """Why it cannot run the task, or None if it can."""
        return None

    def is_exact(self, task: Task) -> bool:
        """Whether its result is the one that hetps promises. If not, "auto" never chooses it."""
        return True

    @abstractmethod
    def prepare(self, algorithm: str, task: Task) -> Operation:
        """Does all that needs neither the arrays nor the other ranks."""

    def lower(self, algorithm: str, task: Task, in_place: bool) -> bytes | None:
        """The task as an operation that the C extension can run by itself, if it is one."""
        return None

    def launch(self, algorithm: str, task: Task) -> Launch | None:
        """The task as work that a GPU does by itself, if it is that."""
        return None

    def check(self, finished: bool) -> None:  # noqa: B027
        """Raises if a launch has failed. `finished` says that the oldest has left the GPU."""

    def awaited(self) -> list[int]:
        """The ranks that the work in progress is known to be waiting for."""
        return []

    def close(self, abort: bool) -> None:  # noqa: B027
        """Frees what it holds. Every rank calls it; with `abort`, it waits for none of them."""


class Unavailable(Backend):
    """Stands for a backend that a group lacks, and says why."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def obstacle(self, task: Task) -> str:
        return self.reason

    def prepare(self, algorithm: str, task: Task) -> Operation:
        raise HetpsError(self.reason)
