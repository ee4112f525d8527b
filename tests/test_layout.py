import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hetps._core.devices import Device
from hetps._core.ranges import split_evenly
from hetps._model.layout import Parameter, make_blocks, shard_evenly


@given(st.integers(0, 50), st.integers(1, 9))
def test_split_evenly_cuts_as_numpy_does(size, pieces):
    ours = [list(range(size)[piece]) for piece in split_evenly(size, pieces)]
    assert ours == [part.tolist() for part in np.array_split(np.arange(size), pieces)]


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=6),
    st.sets(st.integers(0, 6)),
    st.integers(1, 7),
)
def test_servers_hold_every_element_once_and_equally_many(sizes, half_dtype, servers):
    dtypes = [np.dtype("f4" if n in half_dtype else "f8") for n in range(len(sizes))]
    parameters = [Parameter(str(n), (size,), dtypes[n]) for n, size in enumerate(sizes)]
    blocks, held = make_blocks(parameters), [0] * servers
    for block, segments in zip(blocks, shard_evenly(blocks, range(servers)), strict=True):
        assert [n for s in segments for n in range(block.size)[s.span]] == list(range(block.size))
        for segment in segments:
            held[segment.rank] += segment.span.stop - segment.span.start
    assert sum(held) == sum(sizes)
    assert max(held) - min(held) <= 1


def test_a_pooled_buffer_is_reused_only_after_its_last_view_is_gone():
    pool = Device()
    lease = pool.lease(100, np.float32)
    address, view = lease.ctypes.data, lease[10:].reshape(9, 10).T
    del lease
    other = pool.lease(100, np.float32)
    assert other.ctypes.data != address
    del view
    assert pool.lease(100, np.float32).ctypes.data == address
