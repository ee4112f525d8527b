"""Checkpoints on a disk that fails, and folders that two runs want."""

import errno
import json
import os
import shutil
import signal

import pytest
import safetensors.numpy

from hetps import HetpsError
from hetps._cli import main
from hetps._core import durable
from hetps._core.errors import InputError
from hetps._train import folder as run_folder
from hetps._train.executor import StageExecutor

from support import FORMATS, Run, assert_close, crash, simulated, worker

TABLES = {
    "sync": {"D": 1, "deterministic": True},
    "optimizer": {"momentum": 0.5},
    "checkpoint": {"every_steps": 2},
}


def names(run):
    return sorted(path.name for path in (run.folder / "checkpoints").iterdir())


def test_the_last_few_are_kept_and_the_last_holds_the_final_model(tmp_path):
    run = simulated(tmp_path, **TABLES)
    assert names(run) == ["step-10", "step-12", "step-8"]
    saved = safetensors.numpy.load_file(run.folder / "checkpoints/step-12/weights.safetensors")
    assert_close(saved, run.weights)


@pytest.mark.parametrize("name", ["checkpoint.json", "weights.safetensors", "worker-1.safetensors"])
@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, capsys, name, harm):
    run = simulated(tmp_path, **TABLES)
    expected = run.weights
    crash(run, 2)
    content = bytearray((path := run.folder / "checkpoints/step-10" / name).read_bytes())
    content[content.index(b'"clock":') + 8 if "json" in name else -1] ^= 1
    path.unlink() if harm == "remove" else path.write_bytes(
        content[: 99 if harm == "cut" else None]
    )
    simulated(tmp_path, resume=True, **TABLES)
    assert f"step-10 is damaged ({name}" in capsys.readouterr().err
    assert run.summary["resumed_from"] == 8
    assert "damaged-step-10" in names(run)
    assert_close(run.weights, expected)
    assert run.failures() == {}


@pytest.mark.parametrize(
    ("text", "message"), [("{}", "no sound checkpoint"), ('{"format": 3}', "a later hetps")]
)
def test_without_a_sound_checkpoint_nothing_is_overwritten(tmp_path, text, message):
    crash(run := simulated(tmp_path, **TABLES), 1)
    (run.folder / "checkpoints/step-8/checkpoint.json").write_text(text)
    before = run.contents()
    with pytest.raises(InputError, match=message):
        simulated(tmp_path, resume=True, **TABLES)
    assert run.contents() == before


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("fails_at", ["weights.safe", "worker-1", "checkpoint.json", "record"])
def test_a_failing_disk_harms_no_earlier_checkpoint(tmp_path, monkeypatch, capsys, code, fails_at):
    run = simulated(tmp_path, **TABLES)
    before, sync = Run(run.folder / "checkpoints").contents(), durable.sync

    def failing(path):
        if path.name.startswith(fails_at) and (run.folder / "checkpoints/draft").exists():
            raise OSError(code, os.strerror(code))
        sync(path)

    monkeypatch.setattr(durable, "sync", failing)
    simulated(tmp_path, resume=True, train={"steps": 16}, **TABLES)
    assert f"step-14: {os.strerror(code)}" in capsys.readouterr().err
    assert Run(run.folder / "checkpoints").contents() == before
    assert (run.summary["minibatches"], run.summary["checkpoint"]) == ([16, 16], 12)


def test_a_loss_of_nan_leaves_the_earlier_checkpoints_good(tmp_path):
    before = Run(simulated(tmp_path, **TABLES).folder / "checkpoints").contents()
    longer = TABLES | {"train": {"steps": 99}, "checkpoint": {"every_steps": 40}}
    with pytest.raises(HetpsError, match=r"NaN.*--resume goes on from the checkpoint at step 12"):
        simulated(tmp_path, resume=True, **longer | {"optimizer": {"lr": 1e30, "weight_decay": 1}})
    assert Run(tmp_path / "run/checkpoints").contents() == before
    assert simulated(tmp_path, resume=True, **longer).failures() == {}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_even_if_the_job_asks_for_no_checkpoints(tmp_path, monkeypatch, number):
    begin, tables = StageExecutor.begin, {"sync": {"mode": "asp"}, "train": {"steps": 150}}
    with monkeypatch.context() as patch:
        patch.setattr(
            StageExecutor,
            "begin",
            lambda *a: (a[1] == 5 and signal.raise_signal(number), begin(*a)),
        )
        run = simulated(tmp_path, [worker(2), worker(slowdown=9)], **tables)
    assert run.summary["stopped"] == "interrupted"
    assert run.summary["checkpoint"] == min(ends := run.summary["minibatches"]) < max(ends) < 150
    simulated(tmp_path, [worker(2), worker(slowdown=9)], resume=True, **tables)
    assert run.attempts[1].header.start == ends
    assert run.summary["minibatches"] == [150, 150]
    assert run.failures() == {}


@pytest.mark.reports
def test_a_run_goes_on_without_the_files_that_were_removed_to_make_room(tmp_path, capsys):
    crash(run := simulated(tmp_path, **TABLES), 1)
    for name in ("trace.json", "record.jsonl"):
        (run.folder / name).unlink()
    again = ["train", f"{tmp_path}/job.toml", "--simulate", "--resume", f"--out={run.folder}"]
    assert main([*again, "--set=train.steps=40", "--set=checkpoint.keep=99"]) == 0
    crash(run, 1)  # The files are now long enough for that checkpoint, but not its own.
    assert main(again) == 0
    assert json.loads((run.folder / "trace.json").read_text())["traceEvents"]
    assert main(["audit", str(run.folder)]) == 0
    printed = capsys.readouterr()
    assert "record.jsonl is missing or cut" in printed.err
    assert "lacks minibatches 1 to 8" in printed.out


def test_a_resumed_run_saves_at_its_end_and_forgets_another_targets_time(tmp_path):
    train = {"steps": 900, "eval_every": 2, "target_accuracy": 0.5}
    assert "seconds_to_target" in simulated(tmp_path, train=train, **TABLES).summary
    run = simulated(tmp_path, resume=True, train=train | {"steps": 30, "target_accuracy": 1})
    assert run.summary["checkpoint"] == 30
    assert "seconds_to_target" not in run.summary


def test_two_runs_cannot_write_into_one_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "_LOCK_SECONDS", 0)
    crash(run := simulated(tmp_path, **TABLES), 1)
    with run_folder.RunFolder(run.folder, resume=True) as other:
        other.inspect()
        with pytest.raises(InputError, match="another run is writing"):
            simulated(tmp_path, resume=True, **TABLES)
    assert simulated(tmp_path, resume=True, **TABLES).failures() == {}


def test_resume_leaves_a_folder_alone_that_is_no_runs(tmp_path):
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    (tmp_path / "run/job.toml").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        simulated(tmp_path, resume=True)
    assert Run(tmp_path / "run").contents() == {"job.toml": b"mine"}


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_format_goes_on(tmp_path, version):
    sample = FORMATS / f"checkpoint-{version}"
    run = Run(shutil.copytree(sample, tmp_path / "run"))
    words = ["train", str(sample / "job.toml"), "--simulate", "--set=train.steps=8"]
    assert main([*words, "--resume", f"--out={run.folder}"]) == 0
    assert main([*words, f"--out={tmp_path}/whole"]) == 0
    assert run.summary["resumed_from"] == 4
    assert_close(run.weights, Run(tmp_path / "whole").weights)
    assert run.failures() == {}
