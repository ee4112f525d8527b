"""Parameters in blocks and shards."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hetps._model.layout import Parameter, make_blocks, shard_evenly


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=6),
    st.sets(st.integers(0, 6)),
    st.integers(1, 7),
)
def test_servers_hold_every_element_once_and_equally_many(sizes, singles, servers):
    dtypes = [np.dtype("f4" if n in singles else "f8") for n in range(len(sizes))]
    parameters = [Parameter(str(n), (size,), dtypes[n]) for n, size in enumerate(sizes)]
    blocks, held = make_blocks(parameters), [0] * servers
    for block, segments in zip(blocks, shard_evenly(blocks, range(servers)), strict=True):
        assert [n for s in segments for n in range(block.size)[s.span]] == list(range(block.size))
        for segment in segments:
            held[segment.rank] += segment.span.stop - segment.span.start
    assert sum(held) == sum(sizes)
    assert max(held) - min(held) <= 1
