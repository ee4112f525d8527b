"""The choice of what to keep, recompute and swap."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetps._costmodel.rematerialization import ActivationProfile, ActivationSegment


def peak_by_playing(problem, means, edges):
    """Allocates and frees one micro-batch's arrays, beside the others that are held."""
    spans = [slice(*edge) for edge in itertools.pairwise(edges)]
    stored = [
        problem.entering[s.start] + problem.kept[s].sum() * (m == "keep")
        for s, m in zip(spans, means, strict=True)
    ]
    most, others = sum(stored), (problem.held - 1) * sum(stored)
    for span, way in zip(spans[::-1], means[::-1], strict=True):
        most = max(most, sum(stored) + problem.kept[span].sum() * (way == "recompute"))
        stored.pop()
    return others + most + 3 * problem.kept.max() * ("swap" in means)


@settings(max_examples=60)
@given(st.integers(0, 10**9))
def test_the_cheapest_set_within_a_budget_is_that_of_brute_force(seed):
    random = np.random.default_rng(seed)
    layers, held = int(random.integers(1, 7)), int(random.choice([1, 1, 3]))
    kept, entering, seconds = random.integers(1, 30, (3, layers)) * [[1.0], [0.2], [1]]
    problem = ActivationProfile(
        range(3, 3 + layers), held, kept, entering, seconds, random.uniform(0, 3)
    )
    room, best = random.uniform(0.4, 1.1) * held * kept.sum(), math.inf
    for cuts in itertools.product([0, 1], repeat=layers - 1):
        edges = [0, *(1 + np.flatnonzero(cuts)), layers]
        for means in itertools.product(["keep", "recompute", "swap"], repeat=len(edges) - 1):
            prices = {"keep": 0 * kept, "recompute": seconds, "swap": kept * problem.swap_seconds}
            cost = sum(
                prices[m][a:b].sum()
                for m, (a, b) in zip(means, itertools.pairwise(edges), strict=True)
            )
            if cost < best and peak_by_playing(problem, means, edges) <= room:
                best = cost
    if found := problem.cheapest(room, recompute=True, swap=True):
        assert problem.peak(found) <= room
        assert [index for segment in found for index in segment.layers] == [*problem.layers]
    if held == 1:  # With more, it tries only some divisions of the room.
        assert (problem.cost(found) if found else math.inf) == pytest.approx(best)
    assert problem.cheapest(problem.least(True, True), True, True)


def test_square_root_segments_hold_the_root_of_the_depth():
    def peak(depth):
        problem = ActivationProfile(range(depth), 1, *np.ones((3, depth)), 0)
        assert problem.peak([ActivationSegment(problem.layers)]) == depth + 1
        return problem.peak(problem.square_root())

    assert [peak(depth) for depth in (64, 256, 1024)] == [16, 32, 64]
