"""Cutting a sequence into consecutive pieces."""

from collections.abc import Sequence
from itertools import accumulate, pairwise


def split_evenly(size: int, pieces: int) -> list[slice]:
    """Slices of `range(size)`, with the longer ones first as in `numpy.array_split`."""
    length, longer = divmod(size, pieces)
    edges = [piece * length + min(piece, longer) for piece in range(pieces + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


def balanced_cuts(costs: Sequence[float], stages: int) -> tuple[int, ...]:
    """The first layer of each later stage, chosen so that the costliest stage costs least."""
    before = [0.0, *accumulate(costs)]
    layers = len(costs)
    # best[n] is the least cost, and its cuts, of the first n layers in the stages so far.
    best: dict[int, tuple[float, tuple[int, ...]]] = {
        n: (before[n], ()) for n in range(1, layers + 1)
    }
    for stage in range(1, stages):
        best = {
            n: min(
                # The latest cut wins a tie, which keeps an activation with the layer before it.
                (
                    (max(best[cut][0], before[n] - before[cut]), (*best[cut][1], cut))
                    for cut in reversed(range(stage, n))
                ),
                key=lambda option: option[0],
            )
            for n in range(stage + 1, layers + 1)
        }
    return best[layers][1]
