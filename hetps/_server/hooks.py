"""Where a researcher's own optimizer, or own policy for D, enters the server."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hetps._devices import Array
from hetps._errors import InputError
from hetps._job import references


@dataclass(frozen=True)
class Update:
    """A push that a server is about to add. The arrays are one flat shard: change none of them."""

    step: Any
    """What the worker would have added. Under plain SGD, that is -lr times its gradients."""
    weights: Any
    """As they are now."""
    stale_weights: Any
    """Those on which the worker ran its last minibatch."""
    staleness: int
    """How many updates, of all workers, `weights` hold and `stale_weights` lack."""
    worker: int
    minibatch: int
    lr: float
    """That minibatch's learning rate, times its share of the round."""


Policy = Callable[[tuple[int, ...]], int]
"""From each worker's clock, in waves, to D."""


def make(reference: str, key: str) -> Any:
    """One for each shard or gate, so that it can keep state of its own."""
    if not callable(made := references.load(reference, key)()):
        raise InputError(f"{key} must return a function, not {type(made).__name__}.")
    return made


class Corrector:
    def __init__(self, reference: str, rate: Callable[[int, int], float]) -> None:
        self._function, self._rate = make(reference, "optimizer.custom"), rate

    def __call__(
        self,
        arrays: tuple[Array, Array, Array],
        ours: list[int],
        theirs: tuple[int, ...],
        worker: int,
        last: int,
    ) -> Array:
        """`arrays` are the step and the two weights, which hold the updates `ours` and `theirs`."""
        staleness = sum(max(0, now - then) for now, then in zip(ours, theirs, strict=True))
        step = self._function(Update(*arrays, staleness, worker, last, self._rate(worker, last)))
        if getattr(step, "shape", None) != arrays[0].shape:
            raise InputError("optimizer.custom's function must return an array like update.step.")
        result: Array = step.astype(arrays[0].dtype, copy=False)
        return result


def checked_bound(bound: object, most: int) -> int:
    if not isinstance(bound, numbers.Integral) or not 0 <= int(bound) <= most:
        raise InputError(
            f"sync.policy chose D = {bound!r}, but may choose a whole number from 0 to sync.D, "
            f"which is {most}."
        )
    return int(bound)
