"""The user's functions that run on a server: `optimizer.custom`, and `sync.policy` for D."""

import json
import numbers
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import quote, unquote

import numpy as np

from hetps._core.devices import Array, Device, MetaArray, to_host
from hetps._core.errors import InputError
from hetps._formats import references
from hetps._sync.messages import Push
from hetps._sync.updates import UpdateRule

CUSTOM, POLICY = "optimizer.custom", "sync.policy"
_STATE_METHODS = ("state_dict", "load_state_dict")


@dataclass(frozen=True)
class Update:
    """What a job's `optimizer.custom` function is told about a push that a server has received.

    hetps makes these, and the function returns the array to add to the weights. The arrays are
    one flat shard of the model. Do not modify them.
    """

    step: Any
    """What the worker's optimizer would add. Under plain SGD, `-lr` times its gradients."""
    weights: Any
    """The shard's current weights."""
    stale_weights: Any
    """The weights on which the worker ran the last minibatch of this push."""
    staleness: int
    """How many updates, over all workers, are in `weights` but not in `stale_weights`."""
    worker: int
    """The index of the worker that pushed, from 0."""
    minibatch: int
    """The number of the last minibatch in this push, from 1."""
    lr: float
    """That minibatch's learning rate, times its share of the round's samples."""


Policy = Callable[[tuple[int, ...]], int]
"""From each worker's clock, in waves, to D."""


class Hook:
    """An object that the job key `key` has asked for, and whose state goes into checkpoints.

    Each server shard has its own. As in PyTorch, the state is saved through `state_dict()` and
    `load_state_dict(state)`.
    """

    def __init__(self, function: Any, key: str) -> None:
        self.key, self.function = key, function
        self.saves_state = all(hasattr(self.function, name) for name in _STATE_METHODS)
        # With the class in each name, another hook in a resumed job starts afresh.
        self._prefix = f"{key} {type(self.function).__name__} "

    @classmethod
    def named(cls, reference: str, key: str) -> "Hook":
        """The user's function, built by the factory that the job names."""
        if not callable(function := references.load(reference, key)()):
            raise InputError(f"{key} must return a function, not {type(function).__name__}.")
        return cls(function, key)

    def state(self) -> dict[str, Array]:
        """The state dict as arrays on the host. Any other value becomes the bytes of its JSON."""
        arrays = {}
        for name, value in (self.function.state_dict() if self.saves_state else {}).items():
            kind, array = self._encoded(name, value)
            arrays[f"{self._prefix}{kind} {quote(name, safe='')}"] = array
        return arrays

    def _encoded(self, name: object, value: Any) -> tuple[str, Array]:
        if isinstance(value, MetaArray):
            return "array", cast(Array, value)
        if isinstance(name, str):
            if getattr(getattr(value, "dtype", None), "kind", "") in tuple("biuf"):
                kind = "scalar" if isinstance(value, np.generic) else "array"
                return kind, np.array(to_host(value), order="C")
            with suppress(TypeError, ValueError):
                if json.loads(text := json.dumps(value)) == value or value != value:
                    return "json", np.frombuffer(text.encode(), np.uint8)
        raise InputError(
            f"{self.key}: state_dict() has {name!r}, a {type(value).__name__}, which cannot be "
            "saved. Give each array, number or list of numbers a name of its own, as a string."
        )

    def load(self, arrays: Mapping[str, Array], device: Device) -> None:
        """The inverse of `state`. Other hooks' arrays are passed over."""
        decode: dict[str, Callable[[Array], Any]] = {
            "array": lambda array: device.put(array.copy()),
            "scalar": lambda array: array[()],
            "json": lambda array: json.loads(array.tobytes()),
        }
        own = {key: key.split(" ")[-2:] for key in arrays if key.startswith(self._prefix)}
        if own and self.saves_state:
            state = {unquote(name): decode[kind](arrays[key]) for key, (kind, name) in own.items()}
            self.function.load_state_dict(state)


@dataclass(frozen=True)
class Corrector:
    """Calls `optimizer.custom`, which may correct a push for its staleness."""

    hook: Hook
    updates: UpdateRule

    def __call__(self, arrays: Sequence[Array], sees: list[int], worker: int, push: Push) -> Array:
        """`arrays` are the first three fields of an `Update`. `sees` is of the current weights."""
        step, weights, stale_weights = arrays
        staleness = sum(max(0, now - then) for now, then in zip(sees, push.sees, strict=True))
        rate = self.updates.rate(push.last) * self.updates.share(worker, push.last)
        update = Update(step, weights, stale_weights, staleness, worker, push.last, rate)
        corrected: Array = self.hook.function(update)
        if getattr(corrected, "shape", None) != step.shape:
            raise InputError("optimizer.custom's function must return an array like update.step.")
        return corrected.astype(step.dtype, copy=False)


def checked_bound(bound: object, most: int) -> int:
    """The D that a policy returned. Raises unless it is a whole number from 0 to `most`."""
    if not isinstance(bound, numbers.Integral) or not 0 <= int(bound) <= most:
        raise InputError(
            f"sync.policy chose D = {bound!r}, but may choose a whole number from 0 to sync.D, "
            f"which is {most}."
        )
    return int(bound)
