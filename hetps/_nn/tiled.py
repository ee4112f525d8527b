"""Lets a stage see whole matrices, where the layout has them in tiles."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from hetps._devices import device_of
from hetps._layout import Mosaic
from hetps._nn.model import Context, Emit, Errors, Fill, Stage, Values, Weights


class Tiled:
    """One tile is used as it is. Several, because workers split differently, are copied."""

    def __init__(self, stage: Stage, mosaics: Mapping[str, Mosaic]) -> None:
        self._stage = stage
        self._single = {name: m.tiles[0].name for name, m in mosaics.items() if not m.tiles[1:]}
        self._several = {name: m for name, m in mosaics.items() if m.tiles[1:]}

    def forward(self, weights: Weights, inputs: Values, context: Context) -> tuple[Values, Any]:
        whole = {name: weights[tile] for name, tile in self._single.items()}
        whole |= {name: mosaic.join(weights) for name, mosaic in self._several.items()}
        outputs, tape = self._stage.forward({**weights, **whole}, inputs, context)
        return outputs, (tape, device_of(next(iter(whole.values()))))

    def backward(self, tape: Any, errors: Errors, emit: Emit, context: Context) -> Errors:
        tape, device = tape
        whole = {name: device.empty(m.shape, m.tiles[0].dtype) for name, m in self._several.items()}

        def on_whole(fill: Fill) -> None:
            def run(gradients: Weights) -> None:
                for name in self._single.keys() - whole.keys():
                    whole[name] = gradients[self._single[name]]
                fill(ChainMap(whole, gradients))  # type: ignore[arg-type]

            emit(run)

        def share_out(gradients: Weights) -> None:
            for name, mosaic in self._several.items():
                for tile, part in mosaic.parts(whole[name]).items():
                    gradients[tile][...] = part

        found = self._stage.backward(tape, errors, on_whole, context)
        emit(share_out)
        return found
