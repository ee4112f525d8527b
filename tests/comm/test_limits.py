"""Collectives on the smallest and the largest arrays."""

import os

import pytest

from support import succeeds

pytestmark = pytest.mark.launches

PRELUDE = "import numpy as np, hetps\n"


def test_an_empty_array_gives_an_empty_result():
    script = """
comm, empty = hetps.init(), np.ones((0, 3), np.float32)
for name in ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "scatter"):
    result = getattr(comm, name)(empty)
    assert (result.shape, result.dtype) == (empty.shape, empty.dtype), name
print("right")
"""
    succeeds("-c", PRELUDE + script, ranks=3)


@pytest.mark.slow
def test_more_elements_than_a_c_int_counts():
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 15 << 30:
        pytest.skip("needs 16 GB of memory")
    script = """
comm, x = hetps.init(), np.empty(2**31 + 8, np.uint8)
for algorithm in ("auto", "ring", "mpi"):
    x.fill(1 + comm.rank)
    x[-1] = 7
    comm.all_reduce(x, out=x, algorithm=algorithm)
    assert (x[:-1].min(), x[:-1].max(), x[-1]) == (3, 3, 14), algorithm
x.fill(comm.rank)
comm.broadcast(x, root=1, out=x, algorithm="ring-whole")  # One message of that size.
assert x.min() == x.max() == 1
print("right")
"""
    succeeds("-c", PRELUDE + script, ranks=2)
