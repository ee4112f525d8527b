"""Sweeps, simulated and real."""

import csv
import fcntl
import json
import os
import signal
import subprocess
import sys

import pytest

from hetps._cli import main
from hetps._train.coordinator import Coordinator

from support import FORMATS, hetps, worker, write_cluster, write_job


@pytest.mark.slow
@pytest.mark.launches
@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.reports
def test_a_sweep_of_real_runs_outlives_one_that_diverges(tmp_path, ranks):
    job = write_job(tmp_path, [worker()], optimizer={"weight_decay": 1})
    result = hetps("sweep", job, "--vary=optimizer.lr=1e30,0.1", cwd=tmp_path, ranks=ranks)
    assert result.returncode == 0, result.stderr
    rows = (tmp_path / "runs/job-sweep/results.csv").read_text().splitlines()
    assert [row.split(",")[:3] for row in rows[1:]] == [
        ["1e30", "diverged", ""],
        ["0.1", "done", "measured"],
    ]


@pytest.fixture
def sweep(tmp_path):
    job = write_job(tmp_path, train={"eval_every": 2})
    return lambda *words: main(["sweep", str(job), "--simulate", f"--out={tmp_path}/s", *words])


def rows(folder):
    return list(csv.DictReader((folder / "s/results.csv").read_text().splitlines()))


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("s/runs/*/summary.json")}


def test_every_combination_runs_and_those_that_fail_are_marked(tmp_path, sweep):
    varied = ["--vary", "optimizer.lr=0.3, 1e30", "--vary", "worker.cuts=[1],[3],[9]"]
    assert sweep(*varied, "--seeds=2", "--target=40%") == 0
    table = rows(tmp_path)
    assert [row["status"] for row in table] == [
        status for good in ("done", "diverged") for status in (*[good] * 4, "failed", "failed")
    ]
    assert [row["train.seed"] for row in table] == ["0", "1"] * 6
    assert "cuts must rise" in table[-1]["message"]
    for row in table[:4]:
        folder = tmp_path / "s" / row["folder"]
        metrics = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
        first = next(each for each in metrics if float(each["test_accuracy"] or 0) >= 0.4)
        assert float(row["seconds_to_target"]) == float(first["seconds"])
        events = json.loads((folder / "trace.json").read_text())["traceEvents"]
        waits = sum(event["dur"] for event in events if event["name"] == "wait for weights")
        assert float(row["seconds_waiting"]) == pytest.approx(waits / 4e6, rel=1e-3)
    page = (tmp_path / "s/report.html").read_text()
    for words in ("4 done, 4 failed, 4 diverged", "seconds to 40%", "Spread over seeds", "NaN"):
        assert words in page


def test_an_interrupted_sweep_goes_on_where_it_stopped_and_may_grow(tmp_path, sweep, monkeypatch):
    tell = Coordinator._command_stages

    def interrupt_the_second(*arguments):
        if len(stamps(tmp_path)) == 1:
            signal.raise_signal(signal.SIGINT)
        tell(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Coordinator, "_command_stages", interrupt_the_second)
        assert sweep("--vary=sync.D=0,1,2") == 1
    assert [row["status"] for row in rows(tmp_path)] == ["done", "pending", "pending"]
    first = min(stamps(tmp_path).items())
    assert sweep("--vary=sync.D=0,1,2,3") == 0
    assert [(row["status"], row["samples"]) for row in rows(tmp_path)] == [("done", "86")] * 4
    assert first in stamps(tmp_path).items()


def test_a_folder_is_not_mixed_with_other_runs(tmp_path, sweep, capsys):
    assert sweep("--vary=sync.D=0,1") == 0
    before = stamps(tmp_path)
    for change in (
        "--set=optimizer.lr=0.2",
        "--timing-only",
        f"--cluster={write_cluster(tmp_path)}",
    ):
        assert sweep("--vary=sync.D=0,1", change) == 2
        assert "name another folder" in capsys.readouterr().err
    assert sweep(f"--out={tmp_path}") == 2
    assert stamps(tmp_path) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--vary=sync.Dee=0,4"], "unknown key 'Dee' in sync"),
        (["--vary=sync.D=0,four"], "sync.D must be a whole number"),
        (["--vary=sync.D"], "expected KEY=V1,V2"),
        (["--vary=Train.SEED=1,2", "--seeds=2"], "varied twice"),
        (["--seeds=1000000000000"], "a sweep takes 10,000 runs"),
        (["--vary=sync.D=0,1", "--set=data.train=gone.npz"], "gone.npz"),
        (["--vary=sync.D=0,1", "--seeds=9999"], "19,998 runs"),
        (["--seeds=2", "--index=2"], "the runs are 0 to 1"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(tmp_path, sweep, capsys, words, message):
    assert sweep(*words) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "s").exists()


def test_one_impossible_combination_is_only_marked(tmp_path, sweep):
    assert sweep("--vary=sync.mode=ssp,asp", "--vary=sync.pull=eager,lazy") == 0
    assert [row["status"] for row in rows(tmp_path)] == ["done"] * 3 + ["failed"]


def test_a_job_array_makes_each_run_once_and_leaves_a_claimed_one_alone(tmp_path, sweep):
    assert sweep("--vary=sync.D=0,1,2", "--emit-sbatch") == 0
    script = tmp_path / "s/sweep.sbatch"
    assert "#SBATCH --array=0-2\n" in script.read_text()
    assert not stamps(tmp_path)
    environment = os.environ | {"SLURM_ARRAY_TASK_ID": "1", "TEST_BLANK_REPORTS": ""}
    subprocess.run(["bash", script], env=environment, check=True, timeout=120)
    assert [row["status"] for row in rows(tmp_path)] == ["pending", "done", "pending"]
    with min(tmp_path.glob("s/runs/*.toml")).open("rb+") as claim:
        fcntl.flock(claim, fcntl.LOCK_EX)
        assert sweep("--vary=sync.D=0,1,2") == 0
    assert [row["status"] for row in rows(tmp_path)] == ["pending", "done", "done"]


@pytest.mark.reports
def test_names_stay_text_in_the_table_and_the_page(tmp_path):
    job = write_job(tmp_path)
    name = os.fsdecode(b"=SUM(1)<script>$x^$\r=2\n\xff.toml")
    (odd := tmp_path / name).write_text(job.read_text())
    varied = "--vary=plan.hardware={'<script>' = '$(touch x)'}"
    words = ["sweep", str(job), str(odd), varied, "--simulate", f"--out={tmp_path}/s"]
    assert main(words) == 0
    assert [row["job"] for row in rows(tmp_path)] == ["job", r"'=SUM(1)<script>$x^$\r=2\n\udcff"]
    assert "<script>" not in (tmp_path / "s/report.html").read_text()


def test_names_stay_text_in_a_job_array(tmp_path, monkeypatch):
    (home := tmp_path / "a'\n$(touch x)").mkdir()
    monkeypatch.chdir(home)
    (echo := tmp_path / "echo").write_text('#!/bin/sh\nprintf "%s\\0" "$PWD" "$@"\n')
    echo.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(echo))
    varied = "--vary=plan.hardware={a = '`touch x`; \"$HOME\"'}"
    words = ["sweep", str(write_job(home)), varied, "--simulate", "--out", "s\n#SBATCH --mem=1"]
    assert main([*words, "--emit-sbatch"]) == 0
    script, environment = home / words[-1] / "sweep.sbatch", {"SLURM_ARRAY_TASK_ID": "0"}
    passed = subprocess.check_output(["/bin/bash", script], env=environment, text=True, timeout=60)
    assert passed.split("\0") == [str(home), "-P", "-m", "hetps", *words, "--index", "0", ""]
    assert "#SBATCH --mem" not in script.read_text().partition("set -eu")[0]


@pytest.mark.reports
def test_a_stored_sweep_still_opens(tmp_path):
    assert main(["report", str(FORMATS / "sweep-1"), f"--out={tmp_path}/r.html"]) == 0
    assert "1 done, 1 diverged" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(("hosts", "ranks", "gpus"), [(None, 5, 4), (["a", "b"], 3, 2)])
def test_a_job_array_asks_for_gpus_by_node(tmp_path, hosts, ranks, gpus):
    table = {"devices": ["cuda"] * 2, "count": 2} | ({"hosts": hosts} if hosts else {})
    job = write_job(tmp_path, [table], sync={"servers": 1})
    assert (
        main(["sweep", str(job), "--vary=sync.D=0,1", f"--out={tmp_path}/s", "--emit-sbatch"]) == 0
    )
    script = (tmp_path / "s/sweep.sbatch").read_text()
    assert f"--ntasks-per-node={ranks}\n#SBATCH --gpus-per-node={gpus}\n" in script
    assert "per-task" not in script
