"""Cutting ranges."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hetps._core.ranges import split_evenly


@given(st.integers(0, 50), st.integers(1, 9))
def test_split_evenly_cuts_as_numpy_does(size, pieces):
    ours = [list(range(size)[piece]) for piece in split_evenly(size, pieces)]
    assert ours == [part.tolist() for part in np.array_split(np.arange(size), pieces)]
