"""Under `bsp`, gradients are all-reduced in buckets, which the backward pass hands over early."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hetps._core.devices import HOST
from hetps._formats import references
from hetps._formats.job import ModelConfig
from hetps._model.gradients import GradientAccumulator
from hetps._model.interface import Activations, PassContext
from hetps._model.layout import Block
from hetps._model.pytorch.model import TorchModel
from hetps._train.plan import ownership

import reference
from support import START, X, Y, assert_close, crash, simulated, worker

BSP = {"mode": "bsp"}


@pytest.mark.parametrize("order", range(3))
def test_buckets_give_the_weights_of_one_process(tmp_path, monkeypatch, order):
    monkeypatch.setattr(ownership, "BUCKET_BYTES", 150)
    workers, optimizer = [worker(count=2), worker(2, cuts=[4])], {"clip_norm": 0.5}
    run = simulated(tmp_path, workers, order, sync=BSP, optimizer=optimizer)
    assert len(run.history.header.blocks) > 2
    expected = reference.delayed_descent(START, X, Y, [12], 12, lambda *_: 1, 0.05, clip=0.5)
    assert_close(run.weights, expected)
    assert run.failures() == {}


def test_a_run_without_buckets_is_resumed_with_them_and_replays(tmp_path, monkeypatch):
    tables = {"sync": BSP, "optimizer": {"name": "adam"}, "checkpoint": {"every_steps": 4}}
    whole = (run := simulated(tmp_path, [worker(count=3)], **tables)).weights
    crash(run, kept=1)
    monkeypatch.setattr(ownership, "BUCKET_BYTES", 150)
    simulated(tmp_path, [worker(count=3)], resume=True, **tables)
    lines = map(json.loads, (run.folder / "record.jsonl").read_text().splitlines())
    assert ["bucketed" in line for line in lines if line["type"] == "header"] == [False, True]
    assert_close(run.weights, whole)
    assert run.failures() == {}


class Twice(nn.Module):
    """Its weight's gradient comes in two parts, each from a backward pass of its own."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)

    def forward(self, x):
        for _ in range(2):
            x = checkpoint(self.inner, x, use_reentrant=True)
        return x


@pytest.mark.parametrize(("last", "early"), [(lambda: nn.LayerNorm(4), True), (Twice, False)])
def test_a_block_is_handed_over_once_it_is_complete_and_no_sooner(last, early):
    events, x, y = [], X[:6, :4].copy(), Y[:6]

    class Noting(nn.Module):
        def forward(self, x):
            if x.requires_grad:
                x.register_hook(lambda _: events.append("first layer"))
            return x * 1

    def make():
        return nn.Sequential(nn.LayerNorm(4), Noting(), last())

    with references.passing({"model.torch": make}):
        model = TorchModel(ModelConfig(torch=references.FROM_PYTHON, dtype="float64"), 0, [x], y)
    blocks = [Block(n, model.layers[layer].parameters) for n, layer in enumerate((0, 2))]
    stage, handed = model.stage(range(3)), {}

    def on_complete(block, total):
        events.append(block.index)
        handed.update(block.views(total.copy()))

    sums, context = GradientAccumulator(HOST, on_complete, 2), PassContext((), overlaps=True)
    for piece in (slice(0, 3), slice(3, 6)):
        assert not handed
        events.clear()
        outputs, saved = stage.forward(model.scratch_weights(), Activations((x[piece],)), context)
        with sums.adding(blocks) as emit:
            stage.backward(saved, model.loss(outputs, y[piece], 6).grads, emit, context)
    assert events == ([1, "first layer", 0] if early else ["first layer", 1, 0])

    torch.manual_seed(0)
    plain = make().double()
    nn.functional.cross_entropy(plain(torch.tensor(x)), torch.tensor(y)).backward()
    assert_close(handed, {name: np.asarray(p.grad) for name, p in plain.named_parameters()})
