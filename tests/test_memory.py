"""Recomputing, swapping, budgets and 16-bit training."""

import itertools
import math
import re
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hetps._cli import main
from hetps._core.devices import HOST
from hetps._core.devices.offload import FileStore
from hetps._costmodel.rematerialization import ActivationProfile, ActivationSegment
from hetps._model.memory import loss_scaling
from hetps._model.memory.offload import ActivationOffload
from hetps._pipeline.p2p import Neighbour
from hetps._pipeline.schedules.built_in import SCHEDULES
from hetps._train import job_file
from hetps._train.prepare import prepare
from hetps._train.simulate import prepare_simulation, simulate

import models
import reference
from support import START, X, Y, assert_close, scratch, simulated, worker, write_job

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
def test_every_saving_gives_the_same_bits_with_dropout_and_batch_norm(name, schedule, dtype):
    cuts = [2, 4, 6] if schedule == "interleaved" else [6 if name == "vgg" else 4]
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


def peak_by_playing(problem, means, edges):
    """Allocates and frees one micro-batch's arrays, beside the others that are held."""
    spans = [slice(*edge) for edge in itertools.pairwise(edges)]
    stored = [
        problem.entering[s.start] + problem.kept[s].sum() * (m == "keep")
        for s, m in zip(spans, means, strict=True)
    ]
    most, others = sum(stored), (problem.held - 1) * sum(stored)
    for span, way in zip(spans[::-1], means[::-1], strict=True):
        most = max(most, sum(stored) + problem.kept[span].sum() * (way == "recompute"))
        stored.pop()
    return others + most + 3 * problem.kept.max() * ("swap" in means)


@settings(max_examples=60)
@given(st.integers(0, 10**9))
def test_the_cheapest_set_within_a_budget_is_that_of_brute_force(seed):
    random = np.random.default_rng(seed)
    layers, held = int(random.integers(1, 7)), int(random.choice([1, 1, 3]))
    kept, entering, seconds = random.integers(1, 30, (3, layers)) * [[1.0], [0.2], [1]]
    problem = ActivationProfile(
        range(3, 3 + layers), held, kept, entering, seconds, random.uniform(0, 3)
    )
    room, best = random.uniform(0.4, 1.1) * held * kept.sum(), math.inf
    for cuts in itertools.product([0, 1], repeat=layers - 1):
        edges = [0, *(1 + np.flatnonzero(cuts)), layers]
        for means in itertools.product(["keep", "recompute", "swap"], repeat=len(edges) - 1):
            prices = {"keep": 0 * kept, "recompute": seconds, "swap": kept * problem.swap_seconds}
            cost = sum(
                prices[m][a:b].sum()
                for m, (a, b) in zip(means, itertools.pairwise(edges), strict=True)
            )
            if cost < best and peak_by_playing(problem, means, edges) <= room:
                best = cost
    if found := problem.cheapest(room, recompute=True, swap=True):
        assert problem.peak(found) <= room
        assert [index for segment in found for index in segment.layers] == [*problem.layers]
    if held == 1:  # With more, it tries only some divisions of the room.
        assert (problem.cost(found) if found else math.inf) == pytest.approx(best)
    assert problem.cheapest(problem.least(True, True), True, True)


def test_square_root_segments_hold_the_root_of_the_depth():
    def peak(depth):
        problem = ActivationProfile(range(depth), 1, *np.ones((3, depth)), 0)
        assert problem.peak([ActivationSegment(problem.layers)]) == depth + 1
        return problem.peak(problem.square_root())

    assert [peak(depth) for depth in (64, 256, 1024)] == [16, 32, 64]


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
        simulate(simulated_run, tmp_path / "run")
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
    stash = ActivationOffload({}, None, FileStore(HOST, None))
    backs = [stash.keep(each)() for each in (array, array.T)]
    assert stash.nbytes == [array.nbytes]
    for back, given_ in zip(backs, (array, array.T), strict=True):
        assert (back.tolist(), back.strides) == (given_.tolist(), given_.strides)
        assert not np.shares_memory(back, array)


def rounded_descent(half_dtype, steps, scale):
    """The tiny task in plain PyTorch, with each layer's outputs and errors rounded."""

    class Round(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.to(half_dtype).float())
        backward = staticmethod(lambda context, error: error.to(half_dtype).float())

    weights = {
        k: torch.tensor(v, dtype=torch.float32, requires_grad=True) for k, v in START.items()
    }
    optimizer, deal = torch.optim.SGD(weights.values(), 0.05 / scale), reference.rounds(len(Y), [4])
    for (rows,) in itertools.islice(deal, steps):
        x = Round.apply(torch.tensor(X[rows], dtype=torch.float32))
        for layer in (0, 2, 4):
            x = Round.apply(x @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"])
            x = x.relu() if layer < 4 else x
        optimizer.zero_grad()
        (scale * torch.nn.functional.cross_entropy(x, torch.tensor(Y[rows]))).backward()
        optimizer.step()
    return {name: values.detach().numpy() for name, values in weights.items()}


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(("dtype", "scale"), [("bfloat16", 1), ("float16", loss_scaling.START)])
def test_16_bits_round_as_in_pytorch_and_halve_the_messages(
    tmp_path, monkeypatch, dtype, scale, own
):
    sent, send = set(), Neighbour.send

    def note(neighbour, piece, values):
        sent.add(values.arrays[0].dtype)
        send(neighbour, piece, values)

    monkeypatch.setattr(Neighbour, "send", note)
    model = {"dtype": dtype}
    model |= {"name": None, "sizes": None, "torch": f"{models.__file__}:twin"} if own else {}
    keys = {
        "model": model,
        "pipeline": {"schedule": "1f1b", "microbatches": 1},
        "train": {"steps": 4},
    }
    run = simulated(tmp_path, [worker(3, cuts=[1, 4])], **keys)
    expected, exact = (
        rounded_descent(kind, 4, scale) for kind in (getattr(torch, dtype), torch.float32)
    )
    for name, values in run.weights.items():
        assert values.dtype == np.float32
        assert np.abs(values - expected[name]).max() < 0.1 * np.abs(values - exact[name]).max()
    assert sent == {np.dtype(getattr(ml_dtypes, dtype, dtype))}
    assert run.failures() == {}


@pytest.mark.parametrize("schedule", sorted(SCHEDULES.keys() - {"pipedream"}))
@pytest.mark.parametrize("mode", ["wsp", "bsp"])
def test_stages_agree_on_a_loss_scale_that_overflows_and_grows(
    tmp_path, monkeypatch, schedule, mode
):
    monkeypatch.setattr(loss_scaling, "START", 2.0**20)
    monkeypatch.setattr(loss_scaling, "GROWTH_INTERVAL", 2)
    run = simulated(
        tmp_path,
        [worker(2), worker(2 if schedule == "interleaved" else 3)],
        model={"dtype": "float16"},
        train={"steps": 30},
        optimizer={"clip_norm": 1.0},
        sync={"mode": mode},
        pipeline={"schedule": schedule, "Nm": 2, "microbatches": 3},
    )
    assert all(2 < overflows < 25 for overflows in run.summary["overflows"])
    assert run.failures() == {}  # The replay has one scale for the whole model.
    assert 0.01 < np.abs(run.weights["0.weight"] - START["0.weight"]).max() < 1


def test_minibatches_in_flight_with_a_scale_that_failed_halve_it_once():
    scale, used = loss_scaling.LossScale(3, dynamic=True), []
    for minibatch, norm in enumerate([math.inf, math.nan, math.inf, 1, math.inf, 1, 1, 1], 1):
        used.append(loss_scaling.START / scale.of(minibatch))
        assert scale.settle(norm) == (loss_scaling.START / used[-1] if norm == 1 else None)
    assert used == [1, 1, 1, 2, 2, 2, 2, 4]


def test_pipedream_refuses_float16(tmp_path, capsys):
    job = write_job(tmp_path, model={"dtype": "float16"}, pipeline={"schedule": "pipedream"})
    assert main(["train", str(job), "--dry-run"]) == 2
    assert "cannot scale the loss" in capsys.readouterr().err


def test_under_a_budget_the_evaluations_are_the_same(tmp_path):
    runs = []
    for memory in ({}, {"budget": "1 GiB"}):
        (folder := tmp_path / str(len(memory))).mkdir()
        runs.append(simulated(folder, memory=memory, sync={"deterministic": True}))
    assert_close(runs[1].weights, runs[0].weights)
    assert runs[1].summary["test_loss"] == pytest.approx(runs[0].summary["test_loss"])
