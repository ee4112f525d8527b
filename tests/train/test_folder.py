"""Which folder a run takes, and what it leaves there."""

import cProfile
import json
import pstats
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import pytest

from hetps._cli import main

from support import FORMATS, Run, X, Y, worker, write_job


@pytest.fixture(autouse=True)
def _at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*words):
    return main(["train", *map(str, words), "--simulate"])


def job(name="job.toml", steps=4, **tables):
    (path := Path(name)).parent.mkdir(exist_ok=True)
    (scratch := path.parent / "scratch").mkdir(exist_ok=True)
    tables = {"train": {"steps": steps}, "checkpoint": {"every_steps": 2}} | tables
    write_job(scratch, [worker()], **tables).rename(path)
    for file in scratch.iterdir():
        file.rename(path.parent / file.name)
    return path


def run(name):
    return Run(Path("runs", name))


@pytest.mark.parametrize("other", ["job-2.toml", "elsewhere/job.toml"])
def test_resume_takes_only_a_run_of_this_job_file(other):
    assert train(job()) == train(job(other, optimizer={"lr": 0.01})) == 0
    theirs = run("job-2").contents()
    assert train(job(steps=8), "--resume") == 0
    assert run("job-2").contents() == theirs
    assert (run("job").summary["resumed_from"], run("job").summary["minibatches"]) == (4, [8])


def test_resume_of_a_job_that_never_ran_leaves_its_namesake_alone(capsys):
    assert train(job()) == train("job.toml") == 0
    theirs = run("job-2").contents()
    assert train(job("job-2.toml", steps=8), "--resume") == 0
    assert run("job-2").contents() == theirs
    assert "resumed_from" not in run("job-2-2").summary
    assert "is of job-2.toml" in capsys.readouterr().err


def test_resume_takes_the_latest_run_with_the_same_settings_or_else_the_latest():
    for lr in (0.1, 0.2, 0.3):
        assert train(job(), f"--set=optimizer.lr={lr}") == 0
    shutil.rmtree("runs/job")
    assert train(job(steps=6), "--set=optimizer.lr=0.2", "--resume") == 0
    assert train(job(steps=8), "--resume") == 0
    assert [run(name).summary["minibatches"] for name in ("job-2", "job-3")] == [[6], [8]]


def test_a_run_without_an_origin_file_is_resumed_only_by_its_own_job(capsys):
    assert train(job()) == 0
    Path("runs/job/origin.json").unlink(missing_ok=True)
    assert train(job(steps=8, optimizer={"lr": 0.01}), "--resume") == 2
    assert "add --out runs/job;" in capsys.readouterr().err
    assert train(job(steps=8), "--resume") == 0
    assert run("job").summary["resumed_from"] == 4


def test_an_origin_file_of_format_1_is_read():
    assert train(job()) == train(job(), "--set=optimizer.lr=0.01") == 0
    shutil.copy(FORMATS / "origin-1.json", "runs/job/origin.json")
    assert train(job(steps=8), "--resume", "--set=train.seed=0") == 0
    assert run("job").summary["resumed_from"] == 4


def test_resume_says_where_it_found_no_checkpoint(tmp_path, capsys):
    assert train(job(), "--out=unseen", "--resume") == 0
    assert f"{tmp_path}/unseen on host {socket.gethostname()} has no" in capsys.readouterr().err
    shutil.rmtree("unseen/checkpoints")
    Path("unseen/checkpoints").symlink_to("not-mounted")
    Path("unseen/summary.json").unlink()
    before = Run(Path("unseen")).contents()
    assert train("job.toml", "--out=unseen", "--resume") == 2
    assert "is a link to not-mounted" in capsys.readouterr().err
    assert Run(Path("unseen")).contents() == before


@pytest.fixture
def own_data(monkeypatch):
    """Makes a job whose data is known only sample by sample."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def make(train=(X, Y), test=(X, Y), **tables):
        datasets = tuple([*zip(*split, strict=True)] for split in (train, test))
        monkeypatch.setattr("support.datasets", lambda: datasets, raising=False)
        return job(data={"train": None, "test": None, "dataset": "support:datasets"}, **tables)

    return make


def spoilt(array, row, value):
    (array := array.copy())[row] = value
    return array


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_leaves_no_folder(own_data, capsys, split, label):
    assert train(own_data(**{split: (X, spoilt(Y, 5, label))}, checkpoint={})) == 2
    assert f"label {label}" in capsys.readouterr().err
    assert not Path("runs").exists()


def test_a_label_of_minus_100_is_not_out_of_range(own_data):
    assert train(own_data(*[(X, spoilt(Y, 5, -100))] * 2)) == 0


def test_a_bad_label_after_a_resume_leaves_the_run_as_it_was(own_data):
    assert train(own_data()) == 0
    before = run("job").contents()
    assert train(own_data((X, spoilt(Y, 17, 3)), steps=8), "--resume") == 2
    assert run("job").contents() == before


def test_a_bad_label_does_not_cost_the_checkpoints_before_it(own_data):
    assert train(own_data((X, spoilt(Y, 37, 3)), steps=12)) == 2
    assert Path("runs/job/checkpoints/step-6").is_dir()
    assert Path("runs/job/record.jsonl").stat().st_size


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_in_the_test_data_is_named_before_training(own_data, capsys, value):
    Path("mapped").mkdir()
    np.save("mapped/x.npy", x := spoilt(X, 30, value))
    np.save("mapped/y.npy", Y)
    for path in (job("mapped.toml", data={"test": "mapped"}), own_data(test=(x, Y))):
        assert train(path) == 2
        assert "sample 30 holds NaN or infinity" in capsys.readouterr().err
    assert not Path("runs").exists()


def test_nan_in_a_training_sample_is_named_with_the_loss(own_data, capsys):
    assert train(own_data((spoilt(X, 9, np.nan), Y))) == 1
    assert "sample 9 holds NaN" in capsys.readouterr().err


def test_json_files_are_valid_where_the_test_loss_is_nan(own_data, capsys, monkeypatch):
    monkeypatch.setattr("time.monotonic", iter(range(0, 10**9, 100)).__next__)  # Slow to read.
    assert train(own_data(test=(spoilt(X, 30, np.nan), Y))) == 0
    assert "sample 30 holds NaN" in capsys.readouterr().err
    for name, text in run("job").contents().items():
        for each in text.splitlines() if name.endswith(".jsonl") else [text] * (".json" in name):
            json.loads(each, parse_constant=pytest.fail)
    assert run("job").summary["test_loss"] is None
    assert run("job").failures() == {}


@pytest.mark.parametrize("placed", [False, True])
def test_a_dry_run_takes_calls_in_proportion_to_the_workers(placed, capsys):
    def calls(workers):
        tables = [worker(hosts=[f"h{n}"]) for n in range(workers)]
        path = write_job(Path(), tables if placed else [worker(count=workers)])
        (profile := cProfile.Profile()).runcall(main, ["train", str(path), "--dry-run"])
        assert f"worker {workers - 1} stage 0" in capsys.readouterr().out
        return pstats.Stats(profile).total_calls

    _, few, more, most = map(calls, (1, 10, 110, 210))
    assert most - more < 1.05 * (more - few)
