"""How long one kind of device takes over one model's layers."""

from typing import Literal, cast, get_args

import numpy as np

from hetps._core.devices import Array
from hetps._core.errors import InputError
from hetps._formats.cluster import DeviceKind, Profile
from hetps._model.costs import ModelProfile, OpCost, Pass, running_total

Edge = Array | int
"""A layer's index; or many at once, the first layers as a column and the ends as a row."""
_Totals = tuple[Array, Array]
"""A cost's running total over the layers; and the same plus the fixed cost of a stage."""

_CALL_SECONDS = 10e-6
_OPERATIONS_PER_BYTE = 10  # Of peak speed, where the memory's bandwidth is not given.
HOST_BANDWIDTH = 20e9
"""Bytes a second of a typical CPU's memory, for a cluster file that gives none."""


class DeviceCostModel:
    """The time and the activation memory of any range of a model's layers on one kind of device.

    The figures come from the kind's measured profile if it has one, and otherwise from its FLOP/s
    and memory bandwidth. They leave out an emulated slowdown, which the caller applies.
    """

    def __init__(self, kind: DeviceKind, profile: ModelProfile) -> None:
        self.kind, self.profile = kind, profile
        measured, expected = kind.profile, (profile.fingerprint, len(profile))
        if measured and (measured.fingerprint, len(measured.layer)) != expected:
            raise InputError(
                f"the profile of kind {kind.name} is of another model ({measured.model}), or of "
                "other samples or dtype; run `hetps profile` on this job."
            )
        guess = kind.flops / _OPERATIONS_PER_BYTE if kind.flops else None
        self.bandwidth = kind.memory_bandwidth or guess or HOST_BANDWIDTH
        self._totals: dict[float, dict[str, _Totals]] = {}

    def of(self, figure: Pass | Literal["kept"], samples: float, first: Edge, stop: Edge) -> Array:
        """A pass's seconds, or the bytes kept, in a stage with layers `first` to `stop` - 1."""
        if samples not in self._totals:
            profile = self.kind.profile
            columns = _interpolated(profile, samples) if profile else self._modelled(samples)
            self._totals[samples] = {
                key: (running_total(column[:-1]), running_total(column[:-1]) + column[-1])
                for key, column in columns.items()
            }
        before, through = self._totals[samples][figure]
        return cast("Array", through[stop] - before[first])

    def seconds(self, op_cost: OpCost) -> float:
        edges = op_cost.layers.start, op_cost.layers.stop
        passes = sum(float(self.of(name, op_cost.samples, *edges)) for name in op_cost.passes)
        if op_cost.redone:
            passes += op_cost.redone * float(self.of("forward", op_cost.samples, *edges))
        return op_cost.share * passes + op_cost.traffic / self.bandwidth

    def overhead(self, slowdown: float) -> float:
        """The fixed seconds of one action. A slowdown stretches half of them, if measured."""
        return self.kind.overhead * ((1 + slowdown) / 2 if self.kind.profile else 1)

    def _modelled(self, samples: float) -> dict[str, Array]:
        sizes = self.profile.columns
        forward = (
            samples * sizes["operations"] / ((self.kind.flops or 0) * self.kind.efficiency)
            + (samples * sizes["traffic"] + sizes["weights"]) / self.bandwidth
            + sizes["calls"] * _CALL_SECONDS
        )
        # Each of the two gradients costs what the forward pass does. The samples need none.
        to_inputs, to_weights = forward.copy(), forward * (sizes["weights"] > 0)
        to_inputs[0] = 0
        columns = {
            "forward": forward,
            "backward": to_inputs + to_weights,
            "to_inputs": to_inputs,
            "to_weights": to_weights,
            "kept": samples * sizes["kept"],
        }
        return {key: np.append(column, 0) for key, column in columns.items()}


def _interpolated(profile: Profile, samples: float) -> dict[str, Array]:
    """Linear between the measured batch sizes, and in proportion beyond the largest."""
    sizes, rows = profile.batch_sizes, (*profile.layer, profile.stage)
    shares = np.array([np.interp(samples, sizes, row) for row in np.eye(len(sizes))])
    shares *= max(1, samples / sizes[-1])

    def column(key: str) -> Array:
        return np.asarray([getattr(layer, key) for layer in rows] @ shares)

    times = {name: column(f"{name}_ms") / 1e3 for name in get_args(Pass)}
    return times | {"kept": column("kept_bytes")}
