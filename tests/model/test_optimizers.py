"""The optimizers, against torch.optim and their definitions."""

import numpy as np
import pytest
import torch
from torch import nn

from hetps._formats.job import OptimizerConfig
from hetps._model.optimizers import make_optimizer

import reference
from support import CHUNKED, START, X, Y, assert_close, simulated, worker


def test_adam_looks_ahead_as_if_the_gradient_had_come_again():
    settings = OptimizerConfig(name="adam", lr=0.1, lookahead=True)
    adam, mean, square = make_optimizer(settings, lambda p: 0.1, {}), 0, 0
    for step, gradient in enumerate(np.random.default_rng(0).normal(size=(4, 40_000)), 1):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        later = mean
        for _ in range(3):
            later = 0.9 * later + 0.1 * gradient
        size = np.sqrt(square / (1 - 0.999**step)) + 1e-8
        expected = -0.1 * later / (1 - 0.9 ** (step + 3)) / size
        np.testing.assert_allclose(
            adam.step(gradient.copy(), gradient, step, 3), expected, atol=1e-12
        )


OPTIMIZERS = [
    ({"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}, torch.optim.SGD),
    ({"name": "adam"}, torch.optim.Adam),
    (
        {"name": "adam", "lr": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-4},
        torch.optim.Adam,
    ),
    ({"name": "adamw"}, torch.optim.AdamW),
]


def plain_pytorch(make_optimizer, make_scheduler=None, batch_size=11, clip=None):
    equivalent = nn.Sequential(
        nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 6), nn.ReLU(), nn.Linear(6, 3)
    ).double()
    equivalent.load_state_dict({name: torch.tensor(value) for name, value in START.items()})
    optimizer, sampler = (
        make_optimizer(equivalent.parameters()),
        reference.rounds(len(Y), [batch_size]),
    )
    scheduler = make_scheduler and make_scheduler(optimizer)
    for _ in range(12):
        (rows,) = next(sampler)
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            equivalent(torch.tensor(X[rows])), torch.tensor(Y[rows])
        ).backward()
        if clip:
            nn.utils.clip_grad_norm_(equivalent.parameters(), clip)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return {name: value.numpy() for name, value in equivalent.state_dict().items()}


@pytest.mark.parametrize(
    ("schedule", "servers", "clip"),
    [("gpipe", 0, 0.6), ("1f1b", 2, 0.6), ("interleaved", 0, None), ("zero-bubble", 0, 0.6)],
)
@pytest.mark.parametrize(("settings", "kind"), OPTIMIZERS)
def test_bsp_equals_torch_optim(tmp_path, settings, kind, servers, clip, schedule):
    run = simulated(
        tmp_path,
        [worker(2, batch_size=8), worker(1 if schedule in CHUNKED else 3, batch_size=3)],
        optimizer=settings | {"clip_norm": clip},
        sync={"servers": servers},
        pipeline={"schedule": schedule, "microbatches": 3},
    )
    arguments = {key: value for key, value in settings.items() if key != "name"}
    assert_close(run.weights, plain_pytorch(lambda p: kind(p, **arguments), clip=clip))


@pytest.mark.parametrize(("settings", "kind"), OPTIMIZERS)
def test_one_worker_without_delay_equals_torch_optim(tmp_path, settings, kind):
    run = simulated(tmp_path, [worker(2, batch_size=11)], optimizer=settings, pipeline={"Nm": 1})
    arguments = {key: value for key, value in settings.items() if key != "name"}
    assert_close(run.weights, plain_pytorch(lambda parameters: kind(parameters, **arguments)))


@pytest.mark.parametrize("shape", ["constant", "linear", "cosine"])
def test_learning_rate_schedules_equal_pytorchs(tmp_path, shape):
    def scheduler(optimizer):
        kinds = torch.optim.lr_scheduler
        warm_up = kinds.LinearLR(optimizer, 1 / 4, 1, total_iters=3)
        decay = {
            "constant": lambda: kinds.ConstantLR(optimizer, 1),
            "linear": lambda: kinds.LinearLR(optimizer, 1, 0, total_iters=8),
            "cosine": lambda: kinds.CosineAnnealingLR(optimizer, 8),
        }[shape]()
        return kinds.SequentialLR(optimizer, [warm_up, decay], [4])

    optimizer = {"lr": 0.3, "lr_schedule": shape, "warmup_steps": 4}
    run = simulated(tmp_path, [worker(batch_size=11)], optimizer=optimizer, sync={"mode": "bsp"})
    assert_close(run.weights, plain_pytorch(lambda p: torch.optim.SGD(p, 0.3), scheduler))
