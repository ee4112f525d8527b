import os

import numpy  # noqa: F401
import pytest
import threadpoolctl
from hypothesis import HealthCheck, settings

# The same examples on every run, and on every rank.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    threadpoolctl.threadpool_limits(1)  # Or the processes' BLAS threads would spin on each other.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In a parallel run, one process takes all tests that start ranks: one MPI job at a time."""
    for item in items:
        if item.get_closest_marker("launches"):
            item.add_marker(pytest.mark.xdist_group("ranks"))
