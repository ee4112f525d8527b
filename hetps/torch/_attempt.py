"""An *attempt* is a `DistributedOptimizer`'s training from a common start until `finish()`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from hetps._comm.communicator import Communicator
from hetps.torch._carried import Carried
from hetps.torch._settings import Settings


class Workers(NamedTuple):
    """What all attempts of one optimizer share."""

    comm: Communicator
    """For collectives."""
    messages: Communicator
    """For pushes, pulls and the record."""
    settings: Settings
    record: Path | None


class Attempt(ABC):
    """One worker's part in an attempt. All workers begin it together, on the same weights."""

    start: int
    """The number of the step before its first."""
    steps: int
    """The number of this worker's latest step."""

    def synchronize(self, share: float) -> None:  # noqa: B027
        """Combines the workers' gradients, if the mode does that."""

    def forget_gradients(self) -> None:  # noqa: B027
        """Tells that the gradients have been cleared."""

    @abstractmethod
    def step(self, take_step: Callable[[], object], share: float, overflowed: bool | None) -> None:
        """Calls `take_step`, and leaves the next step's weights in the parameters.

        `overflowed` is what a `GradScaler` has found in this worker's gradients, if there is one.
        """

    @abstractmethod
    def finish(self) -> list[int]:
        """Waits for all, and leaves the final weights in the parameters. Returns their `steps`."""

    def carried(self) -> Carried:
        """What the next attempt takes over."""
        return {}

    def own_updates(self) -> dict[str, Any] | None:
        """What a checkpoint needs of this worker, if its model lacks some of the others' work."""
        return None
