import pytest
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


LAUNCHING = ("test_bench", "test_cuda_build", "test_gpu", "test_launched", "test_models")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In a parallel run, one process takes all tests that start ranks: one MPI job at a time."""
    for item in items:
        if item.path.stem in LAUNCHING:
            item.add_marker(pytest.mark.xdist_group("ranks"))
