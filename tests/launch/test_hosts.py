"""Jobs that cross hosts, which tools/testhosts makes out of network namespaces."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hetps._launch.launcher import find_mpiexec
from hetps._train.plan import ownership

import reference
from support import ROOT, START, Run, X, Y, assert_close, worker, write_job

pytestmark = pytest.mark.launches

# A program for every rank: collectives, and then `hetps` with the program's arguments.
PROGRAM = """
import socket, sys, numpy as np, hetps
from hetps._cli import main
comm = hetps.init()
hosts = comm.all_gather(np.array([int(socket.gethostname().removeprefix("host"))]))
assert hosts.tolist() == [1, 1, 2, 2]
for algorithm in ("auto", "two-level"):
    for length in (3, 300_001):
        total = comm.all_reduce(np.arange(length) + comm.rank, algorithm=algorithm)
        assert (total == 4 * np.arange(length) + 6).all()
from hetps._comm.group import ProcessGroup
from hetps._train.plan import ownership
ownership.BUCKET_BYTES, start = 150, ProcessGroup.start_reducing
ProcessGroup.start_reducing = lambda *given: start(*given) and not print("began early")
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def train_on_two_hosts(tmp_path):
    """Each has two ranks."""
    if os.geteuid() or not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("test hosts need root, iproute2 and unshare")
    probe = ["unshare", "--net", "--uts", "--mount", "ip", "link", "add", "type", "veth"]
    if (tried := subprocess.run(probe, capture_output=True, text=True)).returncode:
        pytest.skip(f"test hosts need network namespaces: {tried.stderr.strip()}")

    def train(workers, **tables):
        job = write_job(tmp_path, workers, **tables)
        result = subprocess.run(
            [
                *(ROOT / "tools/testhosts", "-H", "2", "-p", "2", "-t", "150", "--"),
                *(sys.executable, "-c", PROGRAM, "train", job, "--out", tmp_path / "run"),
            ],
            env=os.environ | {"PATH": f"{Path(find_mpiexec()).parent}:{os.environ['PATH']}"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return Run(tmp_path / "run"), result.stdout

    return train


def test_a_pipeline_and_its_server_across_hosts_equal_the_serial_loop(train_on_two_hosts):
    tables = [worker(hosts=["a"]), worker(2, hosts=["a", "b"])]
    run, _ = train_on_two_hosts(tables, sync={"D": 1, "deterministic": True, "hosts": ["b"]})
    sees = reference.least_seen(2, 2, 1, workers=2)
    assert_close(run.weights, reference.stale_sgd(START, X, Y, [4, 4], 12, sees, lr=0.05))
    assert run.failures() == {}


def test_bsp_across_hosts_overlaps_its_buckets_and_equals_one_process(
    train_on_two_hosts, monkeypatch
):
    monkeypatch.setattr(ownership, "BUCKET_BYTES", 150)
    run, printed = train_on_two_hosts([worker(count=4)], sync={"mode": "bsp"})
    assert printed.count("began early") == 4 * 12 * (len(run.history.header.blocks) - 1) > 0
    assert_close(run.weights, reference.delayed_descent(START, X, Y, [16], 12, lambda *_: 1, 0.05))
    assert run.failures() == {}
