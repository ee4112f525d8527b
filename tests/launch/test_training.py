"""Training on real ranks."""

import os

import pytest

from hetps._audit.checks import worst_staleness
from hetps._audit.folder import audit

import reference
from support import START, Run, X, Y, assert_close, hetps, launched, python, worker, write_job

pytestmark = pytest.mark.launches


def test_a_deterministic_run_under_mpiexec_equals_the_serial_loop(tmp_path):
    tables = [worker(3, cuts=[1, 2], batch_size=5), worker(2, cuts=[4], batch_size=3, jitter=0.5)]
    sync = {"D": 1, "servers": 2, "deterministic": True}
    result, run = launched(tmp_path, tables, ranks=7, train={"steps": 20}, sync=sync)
    assert result.returncode == 0, result.stderr
    sees = reference.least_seen(3, 3, 1, workers=2)
    assert_close(run.weights, reference.stale_sgd(START, X, Y, [5, 3], 20, sees, lr=0.05))


@pytest.mark.parametrize("tables", [[worker(2, batch_size=3, count=3)], [worker(batch_size=9)]])
def test_bsp_by_all_reduce_equals_one_process(tmp_path, tables):
    optimizer, saving = {"momentum": 0.5, "clip_norm": 0.4}, {"every_steps": 5}
    result, run = launched(
        tmp_path, tables, sync={"mode": "bsp"}, optimizer=optimizer, checkpoint=saving
    )
    assert result.returncode == 0, result.stderr
    expected = reference.delayed_descent(START, X, Y, [9], 12, lambda *_: 1, 0.05, 0.5, clip=0.4)
    assert_close(run.weights, expected)
    assert '"algorithm":"direct"' in (run.folder / "record.jsonl").read_text()
    assert audit(run.folder, run.attempts, True)[-1].claim.endswith("bit for bit")


@pytest.mark.slow
def test_a_fast_worker_reaches_the_bound_on_real_ranks(tmp_path):
    tables = [worker(2), worker(2, slowdown=100)]
    result, run = launched(
        tmp_path, tables, ranks=6, train={"steps": 30}, sync={"D": 2, "servers": 2}
    )
    assert result.returncode == 0, result.stderr
    assert worst_staleness(run.history) == (1, 6)
    assert run.summary["timing"] == "emulated"
    assert run.failures() == {}


@pytest.mark.parametrize(("env", "threads"), [({}, 1), ({"OMP_NUM_THREADS": "2"}, 2)])
def test_cores_are_shared_out_unless_the_user_set_a_number(tmp_path, monkeypatch, env, threads):
    cores = len(os.sched_getaffinity(0))
    if not 2 <= cores <= 8:
        pytest.skip("needs more ranks than cores, and two cores to share")
    job = write_job(tmp_path, [worker(count=cores)])
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert hetps("train", job, "--out", tmp_path / "run", env=env).returncode == 0
    assert Run(tmp_path / "run").history.ending.threads == threads


def test_ranks_in_another_order_than_the_jobs_find_their_roles(tmp_path):
    (script := tmp_path / "two_hosts.py").write_text(
        "import socket, sys\n"
        "from hetps._cli import main\n"
        "from hetps._comm.transport.world import launcher\n"
        "socket.gethostname = lambda: 'xxyyy'[launcher().rank]\n"
        "sys.exit(main(sys.argv[1:]))\n"
    )
    tables = [worker(2, hosts=["a", "b"], count=2)]
    job = write_job(tmp_path, tables, sync={"hosts": ["b"], "deterministic": True})
    result = python(script, "train", job, "--out", tmp_path / "run", ranks=5)
    assert (result.returncode, result.stderr) == (0, "")
    expected = reference.stale_sgd(START, X, Y, [4, 4], 12, reference.least_seen(2, 2, 0, 2), 0.05)
    assert_close(Run(tmp_path / "run").weights, expected)


def test_a_split_stage_on_real_ranks_equals_one_process(tmp_path):
    table = {"devices": ["cpu", ["cpu"] * 2], "cuts": [2], "shares": [1, [1, 2]], "batch_size": 9}
    result, run = launched(
        tmp_path, [table | {"splits": {"2": "III", "4": "I"}}], sync={"mode": "bsp"}
    )
    assert result.returncode == 0, result.stderr
    assert_close(run.weights, reference.delayed_descent(START, X, Y, [9], 12, lambda *_: 1, 0.05))
