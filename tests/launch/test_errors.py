"""Real runs that fail, and what they then say."""

import pytest

from support import hetps, launched, python, worker, write_job

pytestmark = pytest.mark.launches


@pytest.mark.parametrize(
    ("ranks", "tables", "status", "message"),
    [
        (4, {}, 2, "needs 5 ranks: 4 for the stages of 2 workers, and 1 server"),
        (3, {"sync": {"DD": 1}}, 2, "unknown key"),
        (5, {"data": {"train": "nowhere.npz"}}, 2, "cannot read the data file"),
        (5, {"model": {"dtype": "float32"}, "optimizer": {"lr": 1e30}}, 1, "the loss became NaN"),
    ],
)
def test_an_error_is_printed_once(tmp_path, ranks, tables, status, message):
    result, run = launched(tmp_path, ranks=ranks, **tables)
    assert result.returncode == status
    assert result.stderr.count(message) == 1
    assert "Traceback" not in result.stderr
    assert run.folder.exists() == (status == 1)


@pytest.mark.slow
def test_an_exception_in_one_stage_ends_the_job(tmp_path):
    (tmp_path / "faulty.py").write_text(
        "from torch import nn\n"
        "calls = iter(range(99))\n"
        "class Fault(nn.Module):\n"
        "    def forward(self, x):\n"
        "        return 1 / 0 if next(calls) == 30 else x\n"
        "def build():\n"
        "    return nn.Sequential(nn.Linear(5, 3), Fault())\n"
    )
    model = {"name": None, "sizes": None, "init": None, "torch": "faulty:build"}
    result, _ = launched(tmp_path, [worker(2)], ranks=2, model=model, sync={"mode": "bsp"})
    assert result.returncode == 1
    assert result.stderr.count("ZeroDivisionError") == 1
    assert "rank 1 on" in result.stderr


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


def test_an_exception_in_a_dataset_is_shown_once_with_its_rank_and_stage(tmp_path):
    (tmp_path / "fragile.py").write_text("""
class Fragile:
    def __len__(self): return 40
    def __getitem__(self, i): return [1.0 / (i - 21)] * 5, 0
""")
    data = {"train": None, "test": None, "dataset": "fragile:Fragile"}
    result = hetps("train", write_job(tmp_path, [worker(count=2)], data=data), cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.count("1.0 / (i - 21)") == result.stderr.count("hetps: rank 1") == 1
    assert "worker 1 stage 0: sample 21" in result.stderr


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


def test_pytorchs_out_of_memory_error_gets_advice(tmp_path):
    pytest.importorskip("torch")
    script = """
import sys, torch
from hetps._cli import main
from hetps._train.executor import StageExecutor
def begin(*arguments):
    raise torch.OutOfMemoryError("Tried to allocate 9 GiB")
StageExecutor.begin = begin
sys.exit(main(sys.argv[1:]))
"""
    job = write_job(tmp_path, [worker()], sync={"mode": "bsp"})
    result = python("-c", script, "train", job, "--out", tmp_path / "run", ranks=1)
    assert "out of memory (Tried to allocate 9 GiB). Set memory.budget" in result.stderr
    assert (result.returncode, result.stderr.count("Traceback")) == (1, 0)
