"""Whole scripts that use hetps.torch: the examples, and the ways in which a job can go wrong."""

import difflib
import re

import pytest

import hetps

from support import ROOT, python

pytest.importorskip("torch")

SCRIPTS = ROOT / "examples/scripts"
LOOP = """
import torch, hetps.torch
def main():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = hetps.torch.DistributedOptimizer(optimizer, model, "wsp", Nm=2)
    for _ in range(3 + 20 * hetps.init().rank):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
main()
print("trained", flush=True)
"""


def changes(lines):
    return [line for line in lines if re.match(r"[+-] *\w", line)]


@pytest.mark.parametrize(
    ("name", "pages"),
    [("ddp", []), ("loop", ["README.md"])],
)
def test_the_manual_shows_each_examples_whole_difference(name, pages):
    texts = ((SCRIPTS / f"{name}{end}.py").read_text().splitlines() for end in ("", "_on_hetps"))
    changed = changes(difflib.unified_diff(*texts))
    assert 0 < len(changed) <= 5
    for page in ["docs/how-to/adapt-a-pytorch-script.md", *pages]:
        shown = re.findall(r"```diff\n(.*?)```", (ROOT / page).read_text(), re.S)
        assert changed in [changes(block.splitlines()) for block in shown]


@pytest.mark.slow
@pytest.mark.launches
def test_the_examples_learn():
    program = "import runpy, sys; [*map(runpy.run_path, sys.argv[1:])]"
    result = python("-c", program, *SCRIPTS.glob("*_on_hetps.py"), ranks=2)
    assert (result.returncode, result.stderr) == (0, "")
    assert [float(n) > 0.9 for n in re.findall(r"\d\.\d{3}", result.stdout)] == [True] * 3


@pytest.mark.parametrize(
    ("variables", "words"),
    [({"TORCHELASTIC_RUN_ID": "none", "LOCAL_RANK": "0"}, "torchrun"), ({}, "WORLD_SIZE is 2")],
)
def test_another_launcher_is_refused(monkeypatch, variables, words):
    from hetps.torch import DistributedOptimizer, init_process_group

    for name, value in (variables | {"WORLD_SIZE": "2"}).items():
        monkeypatch.setenv(name, value)
    for start in (init_process_group, lambda: DistributedOptimizer(None, None)):
        with pytest.raises(hetps.HetpsError, match=f"{words}.*mpirun -n 2"):
            start()


@pytest.mark.launches
def test_an_exception_on_one_rank_is_printed_once_and_ends_the_job():
    program = (
        "import os, torch, hetps.torch; hetps.torch.init_process_group()\n"
        "1 / (1 - int(os.environ['LOCAL_RANK'])); torch.distributed.barrier()"
    )
    result = python("-c", program, ranks=2)
    assert result.returncode
    assert re.search(r"rank 1 on \S+ failed", result.stderr)
    assert result.stderr.count("ZeroDivisionError") == 1


@pytest.mark.slow
@pytest.mark.launches
def test_a_script_without_finish_is_warned_and_its_shard_serves_on():
    result = python("-c", LOOP, ranks=2)
    assert (result.returncode, result.stdout.count("trained")) == (0, 2), result.stderr
    assert "rank 0 ended without optimizer.finish()" in result.stderr
