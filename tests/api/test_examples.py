"""The examples, on real ranks."""

import numpy as np
import pytest

from hetps._cli import main

from support import ROOT, Run, hetps, python

pytestmark = pytest.mark.launches


@pytest.mark.slow
def test_the_pytorch_example_learns_and_replays(tmp_path):
    words = ["train", ROOT / "examples/torch.toml", "--set=train.epochs=3"]
    result = hetps(*words, "--out", tmp_path / "run", ranks=3)
    assert result.returncode == 0, result.stderr
    assert Run(tmp_path / "run").summary["test_accuracy"] > 0.9
    assert main(["audit", f"{tmp_path}/run", "--replay"]) == 0


@pytest.mark.slow
def test_the_data_parallel_example_learns_as_one_process_does():
    pytest.importorskip("torch")
    alone, shared = (python(ROOT / "examples/data_parallel.py", ranks=n).stdout for n in (1, 2))
    assert float(alone.split()[-1]) < 0.1
    assert float(shared.split()[-1]) == pytest.approx(float(alone.split()[-1]), abs=0.003)


def test_the_python_examples_run(tmp_path):
    result = python(ROOT / "examples/all_reduce.py", ranks=3)
    assert f"sum {np.full(4, 6.0)}, max {np.full(4, 3.0)}" in result.stdout
    result = python(ROOT / "examples/parameter_server.py", tmp_path / "record", ranks=4)
    assert float(result.stdout.split()[-1]) < 1e-6
    assert main(["audit", f"{tmp_path}/record"]) == 0
    assert main(["audit", f"{tmp_path}/record", "--replay"]) == 2


@pytest.mark.slow
def test_training_from_python():
    result = python(ROOT / "examples/train_from_python.py", ranks=5)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("24,000 samples")
    assert float(result.stdout.split()[-1]) < 0.05
