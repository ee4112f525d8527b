"""These tests run on every rank at once: mpiexec -n 3 python -m pytest --only-mpi tests/mpi"""

import shutil
import socket
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest
from mpi4py import MPI

import hetps
from hetps._core.processes import keep_freed_memory

keep_freed_memory()  # Or page faults on new arrays would take a quarter of the time.

SETUPS = {
    "extension": {},
    "python": {"HETPS_EXTENSION": "0"},
    "hosts": {"hosts": 3},
}


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.mpi(min_size=2))


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    if MPI.COMM_WORLD.rank:
        config.pluginmanager.getplugin("terminalreporter")._tw._file = tempfile.TemporaryFile("w")  # noqa: SIM115


def pytest_runtest_logreport(report):
    # The other ranks would wait for this one in the middle of the test.
    if report.failed:
        print(f"\nrank {MPI.COMM_WORLD.rank}: {report.nodeid}\n{report.longreprtext}", flush=True)
        time.sleep(0.5)
        MPI.COMM_WORLD.Abort(1)


@pytest.fixture(autouse=True)
def blank_reports():
    """These tests make no report, so no rank need import Matplotlib."""


@pytest.fixture(scope="session")
def connect():
    def make(ranks=MPI.COMM_WORLD.size, hosts=1, **variables):
        """A communicator of the first `ranks` ranks, dealt out to `hosts`; None on the others."""
        world = MPI.COMM_WORLD
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            if hosts > 1:
                patch.setattr(socket, "gethostname", lambda: f"host{world.rank % hosts}")
            part = world.Split(world.rank < ranks)
            return hetps.Communicator(part, timeout=60) if world.rank < ranks else None

    return make


@pytest.fixture(scope="session", params=SETUPS)
def make_comm(request, connect):
    return partial(connect, **SETUPS[request.param])


@pytest.fixture(scope="session")
def comm(make_comm):
    return make_comm()


@pytest.fixture
def shared_folder():
    world = MPI.COMM_WORLD
    folder = Path(world.bcast(tempfile.mkdtemp() if world.rank == 0 else None))
    yield folder
    world.Barrier()
    if world.rank == 0:
        shutil.rmtree(folder)
