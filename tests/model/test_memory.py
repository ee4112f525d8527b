"""Recomputation, swapping and memory budgets."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetps._cli import main
from hetps._core.devices import HOST
from hetps._core.devices.offload import FileStore
from hetps._model.memory.offload import ActivationOffload
from hetps._pipeline.registry import SCHEDULES
from hetps._train import job_file
from hetps._train.folder import RunFolder
from hetps._train.prepare import prepare
from hetps._train.simulate import prepare_simulation, simulate

import models
from support import CHUNKED, assert_close, scratch, simulated, worker, write_job

OWN = {"name": None, "sizes": None, "init": None}
IMAGES = {"name": "synthetic", "shape": [1, 8, 8], "train": None, "test": None}
MODELS = {
    "vgg": {
        "model": OWN | {"name": "vgg", "depth": 11, "width": 2, "batch_norm": True},
        "data": IMAGES,
    },
    "resnet": {"model": OWN | {"name": "resnet", "depth": 14, "width": 2}, "data": IMAGES},
    "noisy": {"model": OWN | {"torch": f"{Path(models.__file__)}:noisy"}},
    "Tangled": {"model": OWN | {"torch": f"{Path(models.__file__)}:Tangled"}},
}


def least_budget(folder, workers, **tables):
    job = write_job(
        folder, workers, **tables | {"memory": tables.get("memory", {}) | {"budget": "1 B"}}
    )
    with pytest.raises(Exception, match="the least that would do") as refusal:
        prepare(job_file.load(job))
    return re.search(r"would do is ([\d.]+ \w+)", str(refusal.value))[1]


@pytest.mark.parametrize(
    ("name", "schedule", "dtype"),
    [
        *(("vgg", schedule, "float32") for schedule in SCHEDULES),
        *(("noisy", schedule, "float32") for schedule in ("hetpipe", "zero-bubble")),
        ("resnet", "1f1b", "float64"),
        ("resnet", "gpipe", "bfloat16"),
        ("noisy", "2bw", "float16"),
        ("Tangled", "1f1b", "float32"),
    ],
)
def test_every_memory_optimisation_gives_the_same_bits_with_dropout_and_batch_norm(
    name, schedule, dtype
):
    cuts = [2, 4, 6] if schedule in CHUNKED else [6 if name == "vgg" else 4]
    workers, tables = [worker(2, batch_size=8, cuts=cuts)], MODELS[name] | {"train": {"steps": 3}}
    tables |= {"model": tables["model"] | {"dtype": dtype}, "sync": {"deterministic": True}}
    tables["pipeline"] = {"schedule": schedule, "microbatches": 2}

    def weights(**memory):
        with scratch() as folder:
            if memory.get("budget"):
                memory["budget"] = least_budget(folder, workers, memory=memory, **tables)
            run = simulated(folder, workers, memory=memory, **tables)
            return (run.folder / "weights.safetensors").read_bytes()

    plain = weights()
    assert weights(recompute=True) == plain
    assert weights(swap=True) == plain
    assert weights(recompute="sqrt", swap=True) == plain
    assert weights(budget=True, swap=False) == plain


@pytest.mark.parametrize("memory", [{}, {"recompute": "sqrt"}, {"swap": True}, {"budget": "3 MiB"}])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_arrays_that_a_stage_really_holds_are_those_predicted(tmp_path, memory, dtype):
    """By NumPy's own count of its allocations, which does not depend on the machine."""
    job = write_job(
        tmp_path,
        [worker(batch_size=2048)],
        model={"sizes": [5, *[16] * 64, 3], "init": None, "dtype": dtype},
        data={
            "name": "synthetic",
            "shape": [5],
            "classes": 3,
            "samples": 4096,
            "train": None,
            "test": None,
        },
        train={"steps": 3},
        sync={"mode": "bsp"},
        pipeline={"microbatches": 1},
        optimizer={"lr": 0},
        memory=memory,
    )
    simulated_run = prepare_simulation(job_file.load(job))
    tracemalloc.start()
    try:
        simulate(simulated_run, RunFolder(tmp_path / "run"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    (predicted,) = simulated_run.plan.memory
    assert peak == pytest.approx(predicted, abs=2**20)
    assert predicted > 4 * 2**20 if not memory else predicted <= 3.1 * 2**20


def test_a_budget_that_cannot_be_met_is_refused_with_the_least_that_does(tmp_path, capsys):
    tables = {"model": {"sizes": [5, *[16] * 30, 3], "init": None}, "train": {"batch_size": 512}}
    number, unit = least_budget(tmp_path, [worker(2)], **tables).split()
    words = ["train", str(tmp_path / "job.toml"), "--dry-run"]
    assert main([*words, f"--set=memory.budget={0.95 * float(number)} {unit}"]) == 2
    assert "the least that would do" in capsys.readouterr().err
    assert main([*words, f"--set=memory.budget={number} {unit}"]) == 0
    assert re.search("stage 0 (recomputes|swaps)", capsys.readouterr().out)
    assert main([*words, "--set=memory.budget=1 GiB"]) == 0
    assert "stage 0 keeps its activations" in capsys.readouterr().out
    assert main([*words, "--set=memory.budget=2 gigs"]) == 2
    assert "the unit 'gigs' is unknown" in capsys.readouterr().err
    assert main([*words, "--set=memory.budget=1 GiB", "--set=memory.swap_folder=gone"]) == 2
    assert "memory.swap_folder" in capsys.readouterr().err


@given(st.permutations(range(3)), st.sampled_from(["float32", "int64", "bool"]))
def test_a_swapped_array_comes_back_with_its_values_and_its_strides(axes, dtype):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype).transpose(axes)
    offload = ActivationOffload({}, None, FileStore(HOST, None))
    backs = [offload.keep(each)() for each in (array, array.T)]
    assert offload.nbytes == [array.nbytes]
    for back, given_ in zip(backs, (array, array.T), strict=True):
        assert (back.tolist(), back.strides) == (given_.tolist(), given_.strides)
        assert not np.shares_memory(back, array)


def test_under_a_budget_the_evaluations_are_the_same(tmp_path):
    runs = []
    for memory in ({}, {"budget": "1 GiB"}):
        (folder := tmp_path / str(len(memory))).mkdir()
        runs.append(simulated(folder, memory=memory, sync={"deterministic": True}))
    assert_close(runs[1].weights, runs[0].weights)
    assert runs[1].summary["test_loss"] == pytest.approx(runs[0].summary["test_loss"])
