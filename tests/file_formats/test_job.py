"""Job files: defaults, settings, and one clear message for each mistake."""

import os
import re

import numpy as np
import pytest
import safetensors.numpy

from hetps._cli import main, restarts
from hetps._core.errors import InputError
from hetps._formats import toml
from hetps._train import job_file

from support import ROOT, START, worker, write_job


@pytest.fixture(autouse=True)
def no_ranks(monkeypatch):
    monkeypatch.setattr(restarts, "supervise", lambda *_: pytest.fail("the job was not refused"))


@pytest.mark.parametrize(
    ("sync", "pipeline", "expected"),
    [
        ({}, {}, ("wsp", "hetpipe", 3, 1)),
        ({"mode": "bsp"}, {}, ("bsp", "1f1b", 1, 0)),
        ({"mode": "bsp"}, {"Nm": 2}, ("bsp", "hetpipe", 2, 0)),
        ({"mode": "ssp"}, {}, ("ssp", "1f1b", 3, 1)),
        ({"mode": "ASP"}, {"Nm": 4}, ("asp", "hetpipe", 4, 1)),
        ({}, {"schedule": "1f1b"}, ("bsp", "1f1b", 1, 0)),
        ({}, {"schedule": "hetpipe"}, ("wsp", "hetpipe", 3, 1)),
    ],
)
def test_a_mode_and_a_schedule_find_their_partners(tmp_path, sync, pipeline, expected):
    job = job_file.load(write_job(tmp_path, [worker(2), worker(3)], sync=sync, pipeline=pipeline))
    assert (job.sync.mode, job.pipeline.schedule, job.pipeline.Nm, job.sync.servers) == expected


def test_settings_change_keys_and_replace_their_alternatives(tmp_path):
    settings = [
        "sync.mode=ssp",
        "train.epochs=2",
        "worker.batch_size=7",
        "worker[1].slowdown=[1, 2]",
    ]
    job = job_file.load(write_job(tmp_path, [worker(1), worker(2)]), settings)
    assert (job.sync.mode, job.train.epochs, job.train.steps) == ("ssp", 2, None)
    assert [(w.batch_size, w.slowdown) for w in job.workers] == [(7, 1), (7, (1, 2))]


def test_settings_and_the_file_may_differ_in_letter_case(tmp_path):
    table = {"Devices": [["cpu", "cpu"]], "SHARES": [[1, 2]]}
    path = write_job(tmp_path, [table], SYNC={"d": 1}, Plan={"Samples_per_second": 5})
    path.write_text(path.read_text().replace("steps", "STEPS"))
    settings = ["sync.D=2", "Sync.Deterministic=True", "TRAIN.Epochs=3", "PIPELINE.nm=4"]
    job = job_file.load(path, [*settings, "Worker.0.devices=['cpu']"])
    assert (job.sync.D, job.sync.deterministic, job.pipeline.Nm) == (2, True, 4)
    assert (job.train.epochs, job.train.steps, job.plan.samples_per_second) == (3, None, None)
    assert (job.worker[0].devices, job.worker[0].shares) == (("cpu",), None)


def test_a_folder_whose_name_no_job_file_could_hold_is_refused(tmp_path):
    job = write_job(tmp_path).read_text()
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    (folder / "job.toml").write_text(job)
    with pytest.raises(InputError, match="is not UTF-8; rename"):
        job_file.load(folder / "job.toml")


def refusal(capsys, job, *words):
    out = job.parent / "out"
    assert main(["train", str(job), "--out", str(out), *words]) == 2
    assert not out.exists()
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    return printed.err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.epoch=3", "unknown key 'epoch' in train. Did you mean 'epochs'?"),
        ("optimizer.learning_rate=1", "Did you mean 'lr'?"),
        ("model.sizes=[5, 10000000, 10000000, 3]", "choose a smaller model"),
        ("sync.nm=1", "It belongs under [pipeline]"),
        ("optimiser.lr=1", "Did you mean 'optimizer'?"),
        ("worker.0.slowdwon=1", "in worker[0]. Did you mean 'slowdown'?"),
        ("sync.mode=wps", "Did you mean 'wsp'?"),
        ("train.steps=many", "train.steps must be a whole number, not 'many'"),
        ("train.batch_size=0", "train.batch_size must be a whole number >= 1, not 0"),
        ("optimizer.lr=nan", "optimizer.lr must be a number"),
        ("sync.deterministic=1", "must be true or false"),
        ("model.sizes=[5]", "model.sizes must be a list of length >= 2"),
        ("model.sizes=[5, 1.5]", "model.sizes[1] must be a whole number"),
        ("worker.devices=['cpu', 'gpu']", "worker[0].devices[1] cannot be 'gpu'"),
        (f"worker.devices={['cpu'] * 6}", "6 stages, but the model has only 5 layers"),
        ("worker.cuts=[1, 2]", "takes 1 cut, not 2"),
        ("worker.cuts=[5]", "cuts must rise, and lie from 1 to 4"),
        ("worker.slowdown=[1, 2, 3]", "one per stage"),
        ("worker.count=60000", "the most is 65,536"),
        ("worker.7.count=1", "tables are 0 to 0"),
        ("sync.servers=0", "needs a parameter server"),
        ("model.sizes=[5, 7, 6, 4]", "4.weight in"),
        ("model.sizes=[5, 7, 3]", "has the unknown 4.bias, 4.weight"),
        ("model.init=data.npz", "as from torch.save; hetps unpickles nothing"),
        (f"worker.cuts=[{1 - 2**64}]", "does not fit in 64 bits"),
        ("model.init=.", "Is a directory"),
        ("sync.D=1\nservers=2", "sync.D must be a whole number"),
        (f"model.torch={'m' * 300}:build", "no usable path"),
        ("model.init=nowhere", "as a safetensors file"),
        ("model.torch=nowhere:build", "there is no nowhere.py"),
        ("model.torch=build", 'must be "module:function"'),
        ("data.train=nowhere.npz", "No such file"),
        ("D", "expected TABLE.KEY=VALUE"),
    ],
)
def test_a_bad_key_is_refused(tmp_path, capsys, setting, message):
    assert message in refusal(capsys, write_job(tmp_path), "--set", setting)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"sync": {"mode": "asp", "deterministic": True}}, "would never see"),
        ({"sync": {"mode": "asp", "pull": "lazy"}}, "would never see"),
        ({"train": {"epochs": 1}}, "both epochs and steps"),
        ({"data": {"name": "digits"}}, "not both"),
        ({"optimizer": {"name": "adam", "momentum": 0.9}}, "betas"),
        ({"data": {"test": None}, "train": {"target_accuracy": 0.5}}, "needs test data"),
        ({"model": {"init": None, "sizes": [4, 8, 3]}}, "start model.sizes with 5"),
        (
            {"model": {"init": None, "sizes": [5, 8, 2]}},
            "the label 2, but the model's classes are 0 to 1",
        ),
    ],
)
def test_keys_that_contradict_each_other_are_refused(tmp_path, capsys, tables, message):
    assert message in refusal(capsys, write_job(tmp_path, **tables))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a job needs [model]"),
        ("[model]\n[data]", "needs 'worker'"),
        ("[model]\nname = mlp", "line 2"),
        ("[worker]\ndevices = ['cpu']", "double brackets"),
        ("format = 2", "upgrade"),
        ("a = " + "[" * 100_000, "nested too deeply"),
        ("a = " + "[" * 40 + "]" * 40, "over 32 levels"),
        ("a." * 1_000_000 + "a = 1", "over 32 levels"),
        ("format = 0x" + "f" * 9000, "over 64 bits"),
        ("[model]\nname = \u201cmlp\u201d", "retype its left double quotation mark"),
        ("[model]\nname =\xa0'mlp'", "retype its no-break space"),
        ("[model]\n[Model]", "'model' and 'Model' are one name"),
        ("[sync]\nD = 1\nd = 2\n[model]", "'D' and 'd' are one name"),
        ("#" * (17 << 20), "over 16 MiB"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_file_that_is_no_job_is_refused(tmp_path, capsys, text, message):
    (tmp_path / "job.toml").write_text(text, encoding="utf-8")
    assert message in refusal(capsys, tmp_path / "job.toml")


def test_starting_weights_may_have_another_precision(tmp_path):
    job = write_job(tmp_path)
    halves = {name: value.astype(np.float16) for name, value in START.items()}
    safetensors.numpy.save_file(halves, tmp_path / "start.safetensors")
    assert main(["train", str(job), "--dry-run"]) == 0


def test_an_existing_folder_is_left_alone(tmp_path, capsys):
    job = write_job(tmp_path)
    before = job.read_bytes()
    assert main(["train", str(job), "--out", str(tmp_path)]) == 2
    assert "already exists" in capsys.readouterr().err
    assert job.read_bytes() == before


def test_a_dry_run_prints_ranks_roles_and_cuts(tmp_path, capsys):
    job = write_job(
        tmp_path, [worker(3), worker(2, cuts=[1])], sync={"servers": 2, "deterministic": True}
    )
    assert main(["train", str(job), "--dry-run", "--out", str(tmp_path / "out")]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "local staleness at most 2, global staleness at most 4" in lines
    assert re.search(
        r"3 worker 1 stage 0 cpu 4 \[1\] 42 [\d.]+ \w*B 0-0: Linear\(5, 7\)", str(lines)
    )
    assert lines[-3:-1] == ["5 server 0 cpu 56", "6 server 1 cpu 55"]
    assert "2 copies" in lines[-1]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.toml")), ids=lambda path: path.name)
def test_the_examples_load_and_complete_once(path, tmp_path):
    job = job_file.load(path)
    (tmp_path / "job.toml").write_text(toml.dumps(job))
    assert job_file.load(tmp_path / "job.toml") == job
