"""Real runs that meet trouble in the user's code, or in the shell around them."""

import os
import subprocess
import sys
import tomllib

import pytest

from hetps._core.processes import is_out_of_memory
from hetps._launch.launcher import python_on_ranks

from support import Run, hetps, worker, write_job

DATASET = """
import sys, numpy

class OddError(Exception):
    def __init__(self, path, why):
        super().__init__(f"{{path}} is {{why}}")

class Samples:
    def __len__(self):
        return 40

    def __getitem__(self, row):
        label = row % 3
        if row == 13:
            {mishap}
        return numpy.ones(5), label
"""


def train_on(folder, mishap, loaders=1):
    """The second worker's rank meets the mishap."""
    (folder / "own.py").write_text(DATASET.format(mishap=mishap))
    data = {"train": None, "test": None, "dataset": "own.py:Samples", "loaders": loaders}
    job = write_job(folder, [worker(count=2)], data=data, sync={"mode": "bsp"})
    return hetps("train", job, "--out", folder / "run", ranks=2)


@pytest.mark.parametrize(
    ("mishap", "last", "loaders"),
    [
        ("sys.exit(0)", "SystemExit: 0", 0),
        ("raise OddError('a.png', 'torn')", "OddError: a.png is torn", 1),
    ],
)
def test_a_datasets_failure_gives_its_own_traceback_once(tmp_path, mishap, last, loaders):
    result = train_on(tmp_path, mishap, loaders)
    assert result.returncode == 1
    assert [result.stderr.count(each) for each in ("Traceback", mishap, last)] == [1, 1, 1]
    assert "sample 13 of the training dataset" in result.stderr


def test_a_bad_label_on_another_rank_leaves_no_folder(tmp_path):
    result = train_on(tmp_path, "label = 3")
    assert (result.returncode, result.stderr.count("label 3")) == (2, 1), result.stderr
    assert "hetps: rank 1 on" in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("start", ["itself", "mpiexec"])
def test_a_run_goes_on_when_nobody_reads_its_output(tmp_path, start):
    job, run = write_job(tmp_path, [worker()], sync={"mode": "bsp"}), Run(tmp_path / "run")
    words = ["-m", "hetps", "train", str(job), f"--out={run.folder}"]
    command, environment = python_on_ranks(1, words)
    if start == "itself":
        command = [sys.executable, *words]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.wait(timeout=100) == 0
    assert (run.summary["stopped"], run.summary["minibatches"]) == ("completed", [12])


def test_pytorchs_out_of_memory_error_gets_advice(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "sitecustomize.py").write_text("""
import torch
from hetps._train.executor import Passes
def begin(*arguments):
    raise torch.OutOfMemoryError("Tried to allocate 9 GiB")
Passes.begin = begin
""")
    job = write_job(tmp_path, [worker()], sync={"mode": "bsp"})
    path = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    result = hetps("train", job, "--out", tmp_path / "run", ranks=1, env=path)
    assert "out of memory (Tried to allocate 9 GiB). Set memory.budget" in result.stderr
    assert (result.returncode, result.stderr.count("Traceback")) == (1, 0)


def test_pytorch_running_out_of_host_memory_is_told_from_its_other_errors():
    torch = pytest.importorskip("torch")
    for size, expected in ((2**60, True), (-1, False)):
        with pytest.raises(RuntimeError) as raised:
            torch.empty(size)
        assert is_out_of_memory(raised.value) == expected


def test_a_profile_on_one_rank_marks_its_link_as_assumed(tmp_path):
    job, out = write_job(tmp_path, [worker()], sync={"mode": "bsp"}), tmp_path / "cluster.toml"
    result = hetps("profile", job, "--out", out, "--batch-sizes=2", ranks=1)
    assert "us (assumed)  not measured" in result.stdout, result.stderr
    assert tomllib.loads(out.read_text())["host"][0]["assumed"] == ["inside"]
