"""Computes the work and the memory of built-in layers from their shapes."""

import math
from collections.abc import Sequence

from hetps._model.built_in.layers import MOST_UNFOLDED, Module, Shape
from hetps._model.costs import LayerCost


def sizes_of(
    modules: Sequence[Module], shape: Shape, itemsize: int, input_is_kept: bool = False
) -> list[LayerCost]:
    """Each module's cost for an input of `shape`.

    `input_is_kept` says that an earlier layer already saves that input, so it is not counted again.
    """
    sizes = []
    for module in modules:
        entering, leaving, inner = math.prod(shape), math.prod(module.shape), []
        kept = module.keeps_more + leaving * module.keeps_output
        kept += entering * (module.keeps_input and not input_is_kept)
        for branch in filter(None, module.branches):
            inner += sizes_of(branch, shape, itemsize, input_is_kept)
            input_is_kept |= branch[0].keeps_input
        traffic = entering + leaving + 2 * (module.keeps_more + module.unfolded)
        unfolded = module.unfolded * max(1, MOST_UNFOLDED // max(1, module.unfolded))
        sizes.append(
            LayerCost(
                module.operations + sum(each.operations for each in inner),
                1 + len(inner),
                traffic * itemsize + sum(each.traffic for each in inner),
                kept * itemsize + sum(each.kept for each in inner),
                # Gradients come in and go out, and a convolution may copy each.
                max([2 * (entering + leaving) * itemsize, *(e.scratch for e in inner)]),
                leaving * itemsize,
                workspace=max([unfolded * itemsize, *(each.workspace for each in inner)]),
            )
        )
        shape, input_is_kept = module.shape, module.keeps_output
    return sizes
