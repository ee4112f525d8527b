"""Lets a stage see whole matrices, where the layout has them in tiles."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from hetps._core.devices import device_of
from hetps._model.interface import Activations, Emit, Fill, Gradients, PassContext, Stage, Weights
from hetps._model.layout import ShardedParameter


class ShardedStage:
    """One tile is used as it is. Several, because workers split differently, are copied."""

    def __init__(self, stage: Stage, sharded_parameters: Mapping[str, ShardedParameter]) -> None:
        self._stage = stage
        self._single = {
            name: m.shards[0].name for name, m in sharded_parameters.items() if not m.shards[1:]
        }
        self._several = {name: m for name, m in sharded_parameters.items() if m.shards[1:]}

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        whole = {name: weights[shard] for name, shard in self._single.items()}
        whole |= {name: sharded.join(weights) for name, sharded in self._several.items()}
        outputs, tape = self._stage.forward({**weights, **whole}, inputs, context)
        return outputs, (tape, device_of(next(iter(whole.values()))))

    def backward(self, tape: Any, errors: Gradients, emit: Emit, context: PassContext) -> Gradients:
        tape, device = tape
        whole = {
            name: device.empty(m.shape, m.shards[0].dtype) for name, m in self._several.items()
        }

        def on_whole(fill: Fill) -> None:
            def run(gradients: Weights) -> None:
                for name in self._single.keys() - whole.keys():
                    whole[name] = gradients[self._single[name]]
                fill(ChainMap(whole, gradients))  # type: ignore[arg-type]

            emit(run)

        def share_out(gradients: Weights) -> None:
            for name, sharded in self._several.items():
                for shard, part in sharded.parts(whole[name]).items():
                    gradients[shard][...] = part

        found = self._stage.backward(tape, errors, on_whole, context)
        emit(share_out)
        return found
