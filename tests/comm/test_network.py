"""The simulated network's shared links."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetps._comm.transport.network import SharedLink, VirtualClock


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 30)), min_size=1, max_size=6))
def test_a_link_shares_its_bandwidth_as_a_fluid_model_does(flows):
    clock, ends = VirtualClock(), {}
    link = SharedLink(clock, 2)
    for n, (start, size) in enumerate(flows):
        clock.after(
            start, lambda n=n, size=size: link.carry(size, lambda: ends.update({n: clock.now}))
        )
    while clock.tick(np.inf):
        pass
    starts, left = np.array(flows, float).T
    expected = np.zeros(len(flows))
    for now in np.arange(0, 120, step := 0.02):
        if (left <= 0).all():
            break
        active = (starts <= now) & (left > 0)
        left -= active * 2 * step / max(1, active.sum())
        expected[active] = now
    assert [ends[n] for n in range(len(flows))] == pytest.approx(expected, abs=0.2)
