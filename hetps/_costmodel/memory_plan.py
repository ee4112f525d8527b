"""From a job's [memory] to the segments of one part of the model, and the memory that it takes."""

from dataclasses import dataclass, replace

import numpy as np

from hetps._core.devices import Array
from hetps._costmodel.pipeline import PipelineCostModel
from hetps._costmodel.rematerialization import ActivationProfile, ActivationSegment
from hetps._formats.job import MemoryConfig

_SWAP_SECONDS = {"cpu": 2 / 500e6, "cuda": 0.2 / 12e9}
"""For a byte out and back, until the run has measured it: a disk; PCIe, mostly hidden."""


@dataclass(frozen=True)
class MemoryPlan:
    settings: MemoryConfig
    activations: ActivationProfile
    fixed: float
    """The bytes that no segments can change."""
    room: float
    """For this part of the model."""
    segments: list[ActivationSegment]

    @classmethod
    def choose(
        cls, pipeline: PipelineCostModel, part: int, layers: range, settings: MemoryConfig
    ) -> "MemoryPlan":
        """If nothing fits, the result has the plain stage, and a `peak` above its `room`."""
        device_costs, samples = (
            pipeline.topology.device_costs(pipeline.placement(part)),
            pipeline.largest_piece,
        )
        each = np.array(layers)
        entering = pipeline.topology.profile.crossing(samples)[each]
        if pipeline.placement(part).helpers:
            entering[1:] = np.inf  # A split stage is one segment.
        activations = ActivationProfile(
            layers,
            pipeline.held(part)[1],
            device_costs.of("kept", samples, each, each + 1),
            entering,
            device_costs.of("forward", samples, each, each + 1),
            _SWAP_SECONDS[device_costs.kind.device],
        )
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
        return self.fixed + self.activations.least(*self._means) if any(self._means) else self.peak

    @property
    def redone(self) -> float:
        """The time that they add, as a share of the forward pass."""
        return self.activations.cost(self.segments) / float(self.activations.seconds.sum() or 1)

    @property
    def has_a_choice(self) -> bool:
        """Whether measured times could change the segments."""
        return any(self._means) and self.activations.cost(self.segments) > 0

    def retimed(self, seconds: Array, swap_seconds: float | None) -> "MemoryPlan":
        swap_seconds = swap_seconds or self.activations.swap_seconds
        activations = replace(self.activations, seconds=seconds, swap_seconds=swap_seconds)
        return replace(self, activations=activations)._fitted()

    @property
    def _means(self) -> tuple[bool, bool]:
        """Whether it may choose to recompute, and to swap."""
        budget, recompute, swap = self.settings.budget, self.settings.recompute, self.settings.swap
        free = bool(budget) and not recompute and not swap
        return free and recompute is None, free and swap is None

    def _fitted(self) -> "MemoryPlan":
        found = any(self._means) and self.activations.cheapest(self.room - self.fixed, *self._means)
        return replace(self, segments=found) if found else self
