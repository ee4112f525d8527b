"""The interface of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any

from hetps._comm.algorithms.task import Task
from hetps._core.devices import Array
from hetps._core.errors import HetpsError

Operation = Callable[[Array, Array], Coroutine[Any, Any, None]]
"""Runs one collective from the flat array `x` into `out`. It may be used many times."""


class Backend(ABC):
    """One way to run collectives. Its answers depend only on what all ranks agree on."""

    on_host = False
    """Whether GPU buffers must first be copied to the host."""

    def obstacle(self, task: Task) -> str | None:
        """Why it cannot run the task."""
        return None

    def is_exact(self, task: Task) -> bool:
        """Whether its result is what hetps promises. If not, only a caller can choose it."""
        return True

    @abstractmethod
    def prepare(self, algorithm: str, task: Task) -> Operation:
        """Does all that needs neither the arrays nor the other ranks."""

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
