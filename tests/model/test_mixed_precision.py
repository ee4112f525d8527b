"""16-bit training and loss scaling."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import torch

from hetps._cli import main
from hetps._model.memory import loss_scaling
from hetps._pipeline.p2p import StageLinks
from hetps._pipeline.registry import SCHEDULES

import models
import reference
from support import CHUNKED, START, X, Y, simulated, worker, write_job


def rounded_descent(half_dtype, steps, scale):
    """The tiny task in plain PyTorch, with each layer's outputs and gradients rounded."""

    class Round(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.to(half_dtype).float())
        backward = staticmethod(lambda context, gradient: gradient.to(half_dtype).float())

    weights = {
        k: torch.tensor(v, dtype=torch.float32, requires_grad=True) for k, v in START.items()
    }
    optimizer, sampler = (
        torch.optim.SGD(weights.values(), 0.05 / scale),
        reference.rounds(len(Y), [4]),
    )
    for (rows,) in itertools.islice(sampler, steps):
        x = Round.apply(torch.tensor(X[rows], dtype=torch.float32))
        for layer in (0, 2, 4):
            x = Round.apply(x @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"])
            x = x.relu() if layer < 4 else x
        optimizer.zero_grad()
        (scale * torch.nn.functional.cross_entropy(x, torch.tensor(Y[rows]))).backward()
        optimizer.step()
    return {name: values.detach().numpy() for name, values in weights.items()}


@pytest.mark.parametrize("own", [None, "equivalent", "own_layers"])
@pytest.mark.parametrize(("dtype", "scale"), [("bfloat16", 1), ("float16", loss_scaling.START)])
def test_16_bits_round_as_in_pytorch_and_halve_the_messages(
    tmp_path, monkeypatch, dtype, scale, own
):
    sent, send = set(), StageLinks.send

    def note(links, part, key, values):
        sent.add(values.arrays[0].dtype)
        send(links, part, key, values)

    monkeypatch.setattr(StageLinks, "send", note)
    model = {"dtype": dtype}
    model |= {"name": None, "sizes": None, "torch": f"{models.__file__}:{own}"} if own else {}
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


@pytest.mark.slow
@pytest.mark.parametrize("schedule", sorted(SCHEDULES.keys() - {"pipedream"}))
@pytest.mark.parametrize("mode", ["wsp", "bsp"])
def test_stages_agree_on_a_loss_scale_that_overflows_and_grows(
    tmp_path, monkeypatch, schedule, mode
):
    monkeypatch.setattr(loss_scaling, "START", 2.0**20)
    monkeypatch.setattr(loss_scaling, "GROWTH_INTERVAL", 2)
    run = simulated(
        tmp_path,
        [worker(2), worker(2 if schedule in CHUNKED else 3)],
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
