"""Gives a stage whole weight matrices, where the layout stores them as shards."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from hetps._core.devices import device_of
from hetps._model.interface import (
    Activations,
    Emit,
    Gradients,
    PassContext,
    Stage,
    Weights,
    redirected,
)
from hetps._model.layout import ShardedParameter


class ShardedStage:
    """Wraps a stage, to join shards before its passes and scatter their gradients after.

    A single shard is used without a copy. There are several if workers split a weight differently.
    """

    def __init__(self, stage: Stage, parameters: Mapping[str, ShardedParameter]) -> None:
        self._stage = stage
        self._single = {n: p.shards[0].name for n, p in parameters.items() if not p.shards[1:]}
        self._several = {n: p for n, p in parameters.items() if p.shards[1:]}

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        whole = {name: weights[shard] for name, shard in self._single.items()}
        whole |= {name: parameter.join(weights) for name, parameter in self._several.items()}
        outputs, saved = self._stage.forward({**weights, **whole}, inputs, context)
        return outputs, (saved, device_of(next(iter(whole.values()))))

    def backward(self, saved: Any, grads: Gradients, emit: Emit, context: PassContext) -> Gradients:
        saved, device = saved
        whole = {n: device.empty(p.shape, p.shards[0].dtype) for n, p in self._several.items()}

        def unsharded(gradients: Weights) -> Weights:
            for name in self._single.keys() - whole.keys():
                whole[name] = gradients[self._single[name]]
            return ChainMap(whole, gradients)  # type: ignore[arg-type]

        def scatter(gradients: Weights) -> None:
            for name, parameter in self._several.items():
                for shard, part in parameter.parts(whole[name]).items():
                    gradients[shard][...] = part

        found = self._stage.backward(saved, grads, redirected(emit, unsharded), context)
        emit(scatter)
        return found
