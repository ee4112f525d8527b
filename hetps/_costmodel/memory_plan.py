"""Turns a job's [memory] table into a plan for the activations of one part of the model."""

from dataclasses import dataclass, replace

import numpy as np

from hetps._core.devices import Array
from hetps._costmodel.pipeline import PipelineCostModel
from hetps._costmodel.rematerialization import ActivationProfile, ActivationSegment
from hetps._formats.job import MemoryConfig

_SWAP_SECONDS = {"cpu": 2 / 500e6, "cuda": 0.2 / 12e9}
"""Seconds to swap a byte out and back, until measured: to a disk; over PCIe, mostly hidden."""


@dataclass(frozen=True)
class MemoryPlan:
    """Which layers of one part keep, recompute or swap their activations, and the memory needed."""

    settings: MemoryConfig
    activations: ActivationProfile
    fixed: float
    """The bytes that no segments can change."""
    room: float
    """The bytes of its device that this part may use."""
    segments: list[ActivationSegment]

    @classmethod
    def choose(
        cls, pipeline: PipelineCostModel, part: int, layers: range, settings: MemoryConfig
    ) -> "MemoryPlan":
        """The fastest plan that fits. If none does, the result's `peak` is above its `room`."""
        stage, samples, each = pipeline.placement(part), pipeline.largest_piece, np.array(layers)
        device = pipeline.topology.costs_of(stage)
        entering = pipeline.topology.profile.crossing(samples)[each]
        if stage.helpers:
            entering[1:] = np.inf  # A split stage is one segment.
        kept = device.of("kept", samples, each, each + 1)
        seconds = device.of("forward", samples, each, each + 1)
        held, swap_seconds = pipeline.held(part).activations, _SWAP_SECONDS[device.kind.device]
        activations = ActivationProfile(layers, held, kept, entering, seconds, swap_seconds)
        fixed = float(pipeline.besides_activations(part, layers.start, layers.stop))
        segments = [ActivationSegment(layers, settings.recompute in (True, "stage"))]
        if settings.recompute == "sqrt":
            segments = activations.square_root()
        segments = [segment._replace(swap=bool(settings.swap)) for segment in segments]
        return cls(settings, activations, fixed, pipeline.room(part), segments)._fitted()

    @property
    def peak(self) -> float:
        return self.fixed + self.activations.peak(self.segments)

    @property
    def least(self) -> float:
        """The least room that would do."""
        return self.fixed + self.activations.least(*self._free) if any(self._free) else self.peak

    @property
    def redone(self) -> float:
        """The time that recomputing and swapping add, as a share of the forward pass."""
        return self.activations.cost(self.segments) / float(self.activations.seconds.sum() or 1)

    @property
    def has_a_choice(self) -> bool:
        """Whether measured times could change the segments."""
        return any(self._free) and self.activations.cost(self.segments) > 0

    def retimed(self, seconds: Array, swap_seconds: float | None) -> "MemoryPlan":
        """The plan chosen again, with measured seconds for each layer and for a swapped byte."""
        swap_seconds = swap_seconds or self.activations.swap_seconds
        activations = replace(self.activations, seconds=seconds, swap_seconds=swap_seconds)
        return replace(self, activations=activations)._fitted()

    @property
    def _free(self) -> tuple[bool, bool]:
        """Whether it may choose to recompute, and to swap."""
        budget, recompute, swap = self.settings.budget, self.settings.recompute, self.settings.swap
        free = bool(budget) and not recompute and not swap
        return free and recompute is None, free and swap is None

    def _fitted(self) -> "MemoryPlan":
        found = any(self._free) and self.activations.cheapest(self.room - self.fixed, *self._free)
        return replace(self, segments=found) if found else self
