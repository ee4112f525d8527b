"""Ranks that are killed, frozen, slow or signalled."""

import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from hetps._cli import main
from hetps._launch.launcher import find_mpiexec, python_on_ranks

import reference
from support import (
    ROOT,
    START,
    Run,
    X,
    Y,
    assert_close,
    hetps,
    on_startup,
    python,
    worker,
    write_job,
)

pytestmark = pytest.mark.launches

MISHAP = """
import os, pathlib, resource, signal, time
if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "{rank}":
    from hetps._train.executor import StageExecutor
    begin, mark = StageExecutor.begin, pathlib.Path(__file__ + ".happened")
    def with_a_mishap(executor, minibatch):
        if minibatch == 11 and not mark.exists():
            mark.write_text(str(os.getpid()))
            {mishap}
        begin(executor, minibatch)
    StageExecutor.begin = with_a_mishap
"""


def train_with(tmp_path, rank, mishap, *words, **tables):
    env = on_startup(tmp_path, MISHAP.format(rank=rank, mishap=mishap))
    tables |= {"sync": {"deterministic": True}, "checkpoint": {"every_steps": 4}}
    job = write_job(tmp_path, [worker(2)], **tables)
    return hetps("train", job, "--out", tmp_path / "run", *words, env=env), Run(tmp_path / "run")


def assert_as_if_undisturbed(run, steps=12):
    expected = reference.stale_sgd(START, X, Y, [4], steps, reference.least_seen(2, 2, 0, 1), 0.05)
    assert_close(run.weights, expected)
    assert run.failures() == {}


def test_a_killed_rank_is_named_and_the_run_restarts(tmp_path):
    result, run = train_with(tmp_path, 1, "os.kill(os.getpid(), 9)", "--restarts=1")
    assert result.returncode == 0, result.stderr
    assert re.search(r"rank 1 \(worker 0 stage 1\) on \S+, process \d+, was killed", result.stderr)
    assert run.summary["resumed_from"] in (4, 8)
    assert_as_if_undisturbed(run)


def test_a_job_is_planned_again_without_a_lost_host(tmp_path):
    """The launcher cannot reach b once rank 1 has died there."""
    (launcher := tmp_path / "launcher").write_text(f"""#!/bin/sh
if [ -e {tmp_path}/startup.py.happened ] && grep -qx b "$1"; then exit 1; fi
shift; exec {find_mpiexec()} "$@"
""")
    launcher.chmod(0o755)
    env = on_startup(tmp_path, MISHAP.format(rank=1, mishap="os.kill(os.getpid(), 9)"))
    tables = {"sync": {"mode": "bsp"}, "checkpoint": {"every_steps": 4}}
    job = write_job(tmp_path, [worker(hosts=[host], batch_size=2) for host in "ab"], **tables)
    words = ["--out", tmp_path / "run", "--restarts=1", f"--launcher={launcher} {{hosts}}"]
    result, run = hetps("train", job, *words, env=env), Run(tmp_path / "run")
    assert result.returncode == 0, result.stderr
    assert re.search("cannot reach b, .* had 2 workers .* has 1 worker .* on a\\.", result.stderr)
    assert run.summary["resumed_from"] in (4, 8)
    one_process = reference.stale_sgd(START, X, Y, [4], 12, reference.least_seen(1, 1, 0, 1), 0.05)
    assert_close(run.weights, one_process)
    assert run.failures() == {}


def test_ranks_on_other_hosts_that_were_interrupted_are_not_restarted(tmp_path):
    interrupt = "os.kill(os.getpid(), signal.SIGUSR1)"
    remote = f"--launcher=env -u HETPS_SUPERVISOR {find_mpiexec()}"
    result, run = train_with(tmp_path, 1, interrupt, "--restarts=1", remote, train={"steps": 9999})
    assert (result.returncode, run.summary["stopped"]) == (1, "interrupted")


@pytest.mark.slow
def test_kills_at_random_moments():
    result = python(ROOT / "benchmarks/faults.py", 2)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "waiting"), [(1, r"rank 0 .*: waiting"), (0, r"rank 1 .*: waiting")]
)
def test_a_frozen_rank_ends_the_job_with_one_message(tmp_path, rank, waiting):
    freeze = "os.kill(os.getpid(), signal.SIGSTOP)"
    result, _ = train_with(tmp_path, rank, freeze, train={"timeout": 3})
    assert result.returncode == 1
    assert result.stderr.count("hetps:") == 1
    assert re.search(rf"rank {rank} \(worker 0 stage {rank}\) on \S+ gave no sign", result.stderr)
    assert re.search(waiting, result.stderr)
    frozen = (tmp_path / "startup.py.happened").read_text()
    with suppress(OSError):  # It is gone, or else dying.
        assert "stopped" not in Path("/proc", frozen, "status").read_text()


@pytest.mark.slow
def test_a_slow_rank_gets_a_warning_and_no_more(tmp_path):
    result, run = train_with(tmp_path, 1, "time.sleep(4.5)", train={"timeout": 3})
    assert result.returncode == 0, result.stderr
    assert re.search(r"warning: rank 1 .*alive.*forward pass of minibatch 11", result.stderr)
    assert_as_if_undisturbed(run)


def test_a_full_disk_ends_the_run_with_one_message_and_it_resumes(tmp_path):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))"
    result, run = train_with(tmp_path, 0, limit, train={"steps": 40})
    assert result.returncode == 1
    assert result.stderr.count("checkpoints are untouched; make room") == 1
    assert "Traceback" not in result.stderr
    words = ["train", f"{tmp_path}/job.toml", f"--out={run.folder}", "--resume", "--simulate"]
    assert main(words) == 0
    assert_as_if_undisturbed(run, steps=40)


@pytest.mark.parametrize(
    ("number", "own_launcher"), [(signal.SIGINT, False), (signal.SIGUSR1, True)]
)
def test_a_signal_writes_a_checkpoint_and_stops_the_run(tmp_path, number, own_launcher):
    train, data = {"steps": 10**9, "eval_every": 10**9}, {"loaders": 1}
    job, run = write_job(tmp_path, [worker(count=2)], train=train, data=data), Run(tmp_path / "run")
    words = ["-m", "hetps", "train", str(job), "--out", str(run.folder)]
    command, environment = python_on_ranks(3, words)
    command = command if own_launcher else [sys.executable, *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, env=environment | {"MPIEXEC_TIMEOUT": "150"}, **pipes
    ) as process:
        next(line for line in process.stdout if "samples/s" in line)
        process.send_signal(number)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors.count("hetps: interrupted")) == (1, 1), errors
    assert run.summary["stopped"] == "interrupted"
    assert (run.folder / f"checkpoints/step-{min(run.summary['minibatches'])}").is_dir()
    assert run.failures() == {}
