"""Whole commands and scripts, on real ranks."""

import json
import os
import pty
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from hetps._audit.checks import worst_staleness
from hetps._audit.folder import audit
from hetps._cli import main
from hetps._formats import cluster_file
from hetps._launch.launcher import python_on_ranks

import reference
from support import ROOT, START, Run, X, Y, assert_close, hetps, python, worker, write_job


def train(tmp_path, *arguments, ranks=None, **tables):
    result = hetps(
        "train", write_job(tmp_path, *arguments, **tables), "--out", tmp_path / "run", ranks=ranks
    )
    return result, Run(tmp_path / "run")


def test_the_demo_learns_audits_and_benchmarks(tmp_path):
    result = hetps("demo", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "audit passed" in result.stdout
    assert "geometric mean" in result.stdout
    assert "\x1b" not in result.stdout
    run = Run(tmp_path / "runs/demo")
    assert run.summary["test_accuracy"] > 0.94
    assert json.loads((run.folder / "trace.json").read_text())["traceEvents"]
    assert (run.folder / "report.html").read_text().count("<svg") == 5


def test_a_deterministic_run_under_mpiexec_equals_the_serial_loop(tmp_path):
    tables = [worker(3, cuts=[1, 2], batch_size=5), worker(2, cuts=[4], batch_size=3, jitter=0.5)]
    sync = {"D": 1, "servers": 2, "deterministic": True}
    result, run = train(tmp_path, tables, ranks=7, train={"steps": 20}, sync=sync)
    assert result.returncode == 0, result.stderr
    sees = reference.least_seen(3, 3, 1, workers=2)
    assert_close(run.weights, reference.stale_sgd(START, X, Y, [5, 3], 20, sees, lr=0.05))


@pytest.mark.parametrize("tables", [[worker(2, batch_size=3, count=3)], [worker(batch_size=9)]])
def test_bsp_by_all_reduce_equals_one_process(tmp_path, tables):
    optimizer, saving = {"momentum": 0.5, "clip_norm": 0.4}, {"every_steps": 5}
    result, run = train(
        tmp_path, tables, sync={"mode": "bsp"}, optimizer=optimizer, checkpoint=saving
    )
    assert result.returncode == 0, result.stderr
    expected = reference.delayed_descent(START, X, Y, [9], 12, lambda *_: 1, 0.05, 0.5, clip=0.4)
    assert_close(run.weights, expected)
    through_shared_memory = '"ring":false' in (run.folder / "record.jsonl").read_text()
    assert through_shared_memory == (len(run.history.totals) > 1)
    assert audit(run.folder, run.attempts, True)[-1].claim.endswith("bit for bit")


def test_a_fast_worker_reaches_the_bound_on_real_ranks(tmp_path):
    tables = [worker(2), worker(2, slowdown=100)]
    result, run = train(tmp_path, tables, train={"steps": 30}, sync={"D": 2, "servers": 2})
    assert result.returncode == 0, result.stderr
    assert worst_staleness(run.history) == (1, 6)
    assert run.summary["timing"] == "emulated"
    assert run.failures() == {}


def test_the_pytorch_example_learns_and_replays(tmp_path):
    result = hetps("train", ROOT / "examples/torch.toml", "--out", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    assert Run(tmp_path / "run").summary["test_accuracy"] > 0.9
    assert hetps("audit", tmp_path / "run", "--replay").returncode == 0


@pytest.mark.parametrize(
    ("ranks", "tables", "status", "message"),
    [
        (4, {}, 2, "needs 5 ranks: 4 for the stages of 2 workers, and 1 server"),
        (5, {"sync": {"DD": 1}}, 2, "unknown key"),
        (5, {"data": {"train": "nowhere.npz"}}, 2, "cannot read the data file"),
        (5, {"model": {"dtype": "float32"}, "optimizer": {"lr": 1e30}}, 1, "the loss became NaN"),
    ],
)
def test_an_error_is_printed_once(tmp_path, ranks, tables, status, message):
    result, run = train(tmp_path, ranks=ranks, **tables)
    assert result.returncode == status
    assert result.stderr.count(message) == 1
    assert "Traceback" not in result.stderr
    assert run.folder.exists() == (status == 1)


def test_an_exception_in_one_stage_ends_the_job(tmp_path):
    (tmp_path / "faulty.py").write_text(
        "from torch import nn\n"
        "class Fault(nn.Module):\n"
        "    def forward(self, x):\n"
        "        return 1 / 0 if len(x) == 5 else x\n"
        "def build():\n"
        "    return nn.Sequential(nn.Linear(5, 3), Fault())\n"
    )
    model = {"name": None, "sizes": None, "init": None, "torch": "faulty:build"}
    result, _ = train(tmp_path, [worker(2, batch_size=5)], model=model)
    assert result.returncode == 1
    assert result.stderr.count("ZeroDivisionError") == 1
    assert "rank 1 on" in result.stderr


@pytest.mark.parametrize("failing", ["comm.rank == 2", "True"])
def test_an_uncaught_exception_ends_the_job_with_one_traceback(failing):
    script = (
        f"import hetps; comm = hetps.init(); comm.barrier(); 1 / (not {failing}); comm.barrier()"
    )
    result = python("-c", script, ranks=3)
    assert result.returncode == 1
    assert result.stderr.count("ZeroDivisionError") == 1
    assert re.search(r"rank \d on \S+ failed", result.stderr)


def test_a_launcher_of_another_mpi_is_noticed():
    foreign = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
    result = hetps("bench", "all_reduce", env=foreign)
    assert result.returncode == 2
    assert re.search(r"srun started 4 ranks, but mpi4py loaded \w+.*pip uninstall", result.stderr)


@pytest.mark.parametrize("own_launcher", [False, True])
def test_a_terminal_gets_a_progress_bar(tmp_path, own_launcher):
    controller, terminal = pty.openpty()
    words = ["-m", "hetps", "train", str(write_job(tmp_path, [worker()]))]
    command, environment = python_on_ranks(2, words)
    command = command if own_launcher else [sys.executable, *words]
    environment["MPIEXEC_TIMEOUT"] = "150"
    subprocess.run(command, cwd=tmp_path, stdout=terminal, env=environment, timeout=180, check=True)
    shown = os.read(controller, 1 << 16).decode(errors="replace")
    os.close(controller)
    os.close(terminal)
    assert re.search(r"\x1b.*=.*loss \d.*samples/s.*left", shown)


def test_a_rank_that_exits_early_is_named():
    script = "import hetps; comm = hetps.init(); comm.rank == 1 and exit(3); comm.barrier()"
    result = python("-c", script, ranks=3)
    assert result.returncode
    assert re.search(r"rank 1 on \S+, whose program has ended", result.stderr)


def test_a_killed_job_leaves_nothing_in_shared_memory():
    script = (
        "import os, numpy, hetps; comm = hetps.init(); comm.all_reduce(numpy.ones(10**6))\n"
        "print(open('/proc/self/maps').read(), flush=True); comm.barrier(); os.kill(os.getpid(), 9)"
    )
    mapped = python("-c", script, ranks=2).stdout
    assert "memfd:hetps" in mapped
    assert not [path for path in re.findall(r"/dev/shm/\S+", mapped) if Path(path).exists()]


def test_a_held_pull_that_times_out_names_the_slow_worker_and_not_the_server():
    script = (
        "import time, numpy, hetps; hetps.init().barrier(); hetps.init(timeout=3)\n"
        "ps = hetps.ParameterServer({'w': numpy.zeros(2)}, D=0)\n"
        "if ps.worker is None: ps.serve()\n"
        "if ps.worker == 1: time.sleep(100)\n"
        "while True: ps.push(ps.pull())"
    )
    result = python("-c", script, ranks=3)
    assert re.search(
        r"in pull, the server on rank 2 waited 3 s for rank 1 on \S+\. ", result.stderr
    )


def test_a_wheel_of_another_mpi_than_the_launchers_is_noticed_before_it_crashes():
    if not any(metadata.distributions(name="mpich")):
        pytest.skip("needs the mpich wheel")
    result = hetps("doctor", env={"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"})
    assert re.search(r"FAILED +Open MPI's mpirun.*pip uninstall mpich", result.stdout)


def test_importing_starts_no_mpi_and_loads_nothing_heavy():
    script = "import sys, hetps; hetps.init, hetps.ParameterServer; print(*sys.modules)"
    loaded = set(python("-c", script).stdout.split())
    assert "hetps._comm.communicator" in loaded
    assert not loaded & {"mpi4py.MPI", "torch", "cupy", "matplotlib"}


@pytest.mark.parametrize(("env", "threads"), [({}, 1), ({"OMP_NUM_THREADS": "2"}, 2)])
def test_cores_are_shared_out_unless_the_user_set_a_number(tmp_path, monkeypatch, env, threads):
    cores = len(os.sched_getaffinity(0))
    if not 2 <= cores <= 8:
        pytest.skip("needs more ranks than cores, and two cores to share")
    job = write_job(tmp_path, [worker(count=cores)])
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert hetps("train", job, "--out", tmp_path / "run", env=env).returncode == 0
    assert Run(tmp_path / "run").history.ending.threads == threads


def test_doctor_tries_real_ranks():
    result = hetps("doctor", env={"HETPS_EXTENSION": "0"})
    assert result.returncode == 0, result.stdout
    assert "no C extension" in result.stdout
    assert "all-reduce works" in result.stdout


def test_the_data_parallel_example_learns_as_one_process_does():
    pytest.importorskip("torch")
    alone, shared = (python(ROOT / "examples/data_parallel.py", ranks=n).stdout for n in (1, 3))
    assert float(alone.split()[-1]) < 0.1
    assert float(shared.split()[-1]) == pytest.approx(float(alone.split()[-1]), abs=0.003)


def test_the_python_examples_run(tmp_path):
    result = python(ROOT / "examples/all_reduce.py", ranks=3)
    assert f"sum {np.full(4, 6.0)}, max {np.full(4, 3.0)}" in result.stdout
    result = python(ROOT / "examples/parameter_server.py", tmp_path / "record", ranks=4)
    assert float(result.stdout.split()[-1]) < 1e-6
    assert hetps("audit", tmp_path / "record").returncode == 0
    assert hetps("audit", tmp_path / "record", "--replay").returncode == 2


def test_profile_plan_and_train_follow_one_another(tmp_path):
    model = {"sizes": [5, 400, 400, 3], "init": None}
    job = write_job(tmp_path, [worker(2, slowdown=[1, 2])], model=model, train={"batch_size": 32})
    result = hetps("profile", job, "--batch-sizes=2,16", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    cluster = cluster_file.load(tmp_path / "cluster.toml")
    assert [host.devices for host in cluster.host] == [("cpu", "cpu-2x-slower")]
    for kind in cluster.kind:
        assert kind.profile.layer[1].kept_bytes == (2 * 400 * 8, 16 * 400 * 8)
    assert main(["plan", str(job), f"--cluster={tmp_path}/cluster.toml", "--grouping=NP"]) == 0
    result = hetps("train", "job-planned.toml", "--out", "run", cwd=tmp_path)
    assert "the plan predicted" in result.stdout, result.stderr
    assert Run(tmp_path / "run").failures() == {}
    result = hetps("train", "job-planned.toml", '--set=plan.hardware={cpu="Z80"}', cwd=tmp_path)
    assert (result.returncode, result.stderr.count("did not land as planned")) == (2, 1)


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


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_sweep_of_real_runs_outlives_one_that_diverges(tmp_path, ranks):
    job = write_job(tmp_path, [worker()], optimizer={"weight_decay": 1})
    result = hetps("sweep", job, "--vary=optimizer.lr=1e30,0.1", cwd=tmp_path, ranks=ranks)
    assert result.returncode == 0, result.stderr
    rows = (tmp_path / "runs/job-sweep/results.csv").read_text().splitlines()
    assert [row.split(",")[:3] for row in rows[1:]] == [
        ["1e30", "diverged", ""],
        ["0.1", "done", "measured"],
    ]


def test_a_full_swap_disk_ends_the_run_with_one_message_and_leaves_no_file(tmp_path):
    (script := tmp_path / "full_disk.py").write_text(
        "import os, sys\n"
        "from hetps._cli import main\n"
        "write, full = os.pwritev, os.open('/dev/full', os.O_WRONLY)\n"
        "os.pwritev = lambda file, parts, at: write(full if at > 200 else file, parts, at)\n"
        "sys.exit(main(sys.argv[1:]))\n"
    )
    (swap := tmp_path / "swap").mkdir()
    job = write_job(tmp_path, [worker(2)], memory={"swap": True, "swap_folder": "swap"})
    result = python(script, "train", job, "--out", tmp_path / "run", ranks=3)
    assert result.returncode == 1
    assert result.stderr.count(f"cannot swap to {swap}: No space left on device") == 1
    assert "Traceback" not in result.stderr
    assert not any(swap.iterdir())


def test_a_split_stage_on_real_ranks_equals_one_process(tmp_path):
    table = {"devices": ["cpu", ["cpu"] * 2], "cuts": [2], "shares": [1, [1, 2]], "batch_size": 9}
    result, run = train(
        tmp_path, [table | {"splits": {"2": "III", "4": "I"}}], sync={"mode": "bsp"}
    )
    assert result.returncode == 0, result.stderr
    assert_close(run.weights, reference.delayed_descent(START, X, Y, [9], 12, lambda *_: 1, 0.05))
