import gc
import os
from pathlib import Path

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

gc.set_threshold(50_000)  # A full collection is slow once PyTorch is loaded.

# For the processes that tests start. Their idle threads must sleep, since the cores are shared.
os.environ.update(OPENBLAS_THREAD_TIMEOUT="4", OMP_WAIT_POLICY="passive")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent / "startup"), os.getenv("PYTHONPATH")])
)


@pytest.fixture(autouse=True)
def blank_reports(request, monkeypatch):
    """Drawing a report takes ten times as long as a tiny run."""
    if not request.node.get_closest_marker("reports"):
        monkeypatch.setenv("TEST_BLANK_REPORTS", "1")
        monkeypatch.setattr("hetps._report.page.render", lambda *run: "")
        monkeypatch.setattr("hetps._report.page.svg", lambda figure: "")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In a parallel run, one process takes all tests that start ranks: one MPI job at a time."""
    for item in items:
        if item.get_closest_marker("launches"):
            item.add_marker(pytest.mark.xdist_group("ranks"))
