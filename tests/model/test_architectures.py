"""Built-in convolutional nets and users' own modules, against plain PyTorch."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from hetps._core.errors import InputError
from hetps._formats.job import ModelConfig
from hetps._model.build import build_model
from hetps._model.interface import Activations, PassContext

import models
import reference
from support import ROOT, X, Y, assert_close, simulated, worker

EQUIVALENTS = runpy.run_path(str(ROOT / "examples/pytorch_equivalents.py"))
MODELS = Path(models.__file__)


def users(name, **keys):
    return {"name": None, "sizes": None, "init": None, "torch": f"{MODELS}:{name}", **keys}


def plain_pytorch(module, batch_of, sizes, pieces, steps, loss=None):
    """SGD on whole rounds. Batch norm sees each micro-batch alone, and buffers are worker 0's."""
    optimizer = torch.optim.SGD(module.parameters(), 0.05, momentum=0.5, weight_decay=0.01)
    sampler, curve = reference.rounds(len(Y), sizes), []
    loss = loss or (lambda out, y: nn.functional.cross_entropy(getattr(out, "logits", out), y))
    for step in range(1, steps + 1):
        batches = next(sampler)
        targets = sum(int((batch_of(rows)[1] != -100).sum()) for rows in batches)
        optimizer.zero_grad()
        curve.append(0)
        for number, rows in enumerate(batches):
            parts = (each.tensor_split(pieces) for each in batch_of(rows))
            for x, y in (pair for pair in zip(*parts, strict=True) if len(pair[0])):
                part = loss(module(x), y) * (y != -100).sum() / targets
                part.backward()
                curve[-1] += part.item()
            if number == 0:
                kept = [buffer.clone() for buffer in module.buffers()]
        for buffer, value in zip(module.buffers(), kept, strict=True):
            buffer.copy_(value)
        if hasattr(module, "calls"):  # It ignores the samples, so it counts whole rounds.
            module.calls.fill_(step)
        optimizer.step()
    return {name: value.numpy() for name, value in module.state_dict().items()}, curve


def assert_like_pytorch(folder, make, batch_of, tables, schedule, steps=4, loss=None, **keys):
    optimizer = {"momentum": 0.5, "weight_decay": 0.01}
    pipeline = {"schedule": schedule, "microbatches": 2}
    run = simulated(
        folder, tables, train={"steps": steps}, optimizer=optimizer, pipeline=pipeline, **keys
    )
    torch.manual_seed(0)
    module, sizes = make().double(), [table["batch_size"] for table in tables]
    weights, curve = plain_pytorch(module.train(), batch_of, sizes, 2, steps, loss)
    assert_close(run.weights, weights)
    assert [float(row["loss"]) for row in run.metrics] == pytest.approx(curve)
    module.load_state_dict(safetensors.torch.load_file(run.folder / "weights.safetensors"))
    assert run.failures() == {}
    return run, module.eval()


def rows_of(x):
    return lambda rows: (torch.tensor(x[rows]), torch.tensor(Y[rows]))


def images(folder, shape):
    x = np.random.default_rng(1).normal(size=(len(Y), *shape))
    np.savez(folder / "images.npz", x=x, y=Y)
    return x, {"train": "images.npz", "test": "images.npz"}


@pytest.mark.parametrize(
    ("shape", "keys", "schedule"),
    [
        ((2, 9, 7), {"name": "vgg", "depth": 11, "batch_norm": True, "dropout": 0}, "gpipe"),
        ((1, 33, 33), {"name": "vgg", "depth": 19, "dropout": 0}, "zero-bubble"),
        ((3, 8, 8), {"name": "resnet", "depth": 14}, "zero-bubble"),
        ((1, 66, 65), {"name": "resnet", "depth": 18}, "interleaved"),
        ((1, 24, 24), {"name": "resnet", "depth": 50}, "1f1b"),
    ],
)
def test_a_built_in_net_trains_and_evaluates_as_its_pytorch_equivalent(
    tmp_path, shape, keys, schedule
):
    x, data = images(tmp_path, shape)

    def equivalent():
        torch.manual_seed(0)
        options = {key: value for key, value in keys.items() if key != "name"}
        return EQUIVALENTS[keys["name"]](shape, 3, width=2, **options)

    safetensors.torch.save_file(equivalent().state_dict(), tmp_path / "equivalent.safetensors")
    model = keys | {"width": 2, "sizes": None, "init": "equivalent.safetensors"}
    tables = [worker(3, batch_size=9), worker(2, batch_size=8)]
    run, module = assert_like_pytorch(
        tmp_path, equivalent, rows_of(x), tables, schedule, steps=2, model=model, data=data
    )
    loss = nn.functional.cross_entropy(module(torch.tensor(x)), torch.tensor(Y))
    assert run.summary["test_loss"] == pytest.approx(loss.item())


@pytest.mark.parametrize(
    ("name", "cuts", "schedule"),
    [
        ("Tangled", ["relu", "again"], "1f1b"),
        ("Tangled", None, "zero-bubble"),
        ("Tangled", None, "interleaved"),
        ("chain", [2, 3], "gpipe"),
        ("chain", [1, 6], "zero-bubble"),
    ],
)
def test_a_users_model_trains_as_in_pytorch_wherever_it_is_cut(tmp_path, name, cuts, schedule):
    first = worker(3, batch_size=8) | ({"cuts": cuts} if cuts else {})
    # Batch norm needs two samples; the traced model also gets micro-batches of one.
    tables = [first, worker(2, batch_size=3 if name == "Tangled" else 7)]
    make = getattr(models, name)
    assert_like_pytorch(tmp_path, make, rows_of(X), tables, schedule, model=users(name))


@pytest.mark.slow
def test_a_tiny_gpt2_with_tied_embeddings_on_sentences_of_changing_length(tmp_path):
    pytest.importorskip("transformers")
    data = {
        "train": None,
        "test": None,
        "dataset": f"{MODELS}:sentences",
        "collate": f"{MODELS}:pad",
    }
    run, _ = assert_like_pytorch(
        tmp_path,
        models.tiny_gpt2,
        lambda rows: models.pad([models.sentences()[row] for row in rows]),
        [worker(2, batch_size=3, cuts=["transformer.h.1"]), worker(2, batch_size=2)],
        "1f1b",
        loss=models.next_token_loss,
        model=users("tiny_gpt2", loss=f"{MODELS}:next_token_loss"),
        data=data,
    )
    assert (run.weights["lm_head.weight"] == run.weights["transformer.wte.weight"]).all()


@pytest.mark.slow
def test_a_tiny_resnet_18_of_another_library(tmp_path):
    pytest.importorskip("transformers")
    x, data = images(tmp_path, (3, 40, 40))
    tables = [worker(2, batch_size=8), worker(2, batch_size=8, cuts=["resnet.encoder.stages.2"])]
    keys = {"model": users("tiny_resnet"), "data": data}
    assert_like_pytorch(tmp_path, models.tiny_resnet, rows_of(x), tables, "1f1b", 2, **keys)


def test_zero_bubble_leaves_the_weights_gradients_for_later_and_repeats_no_work():
    from torch.utils.flop_counter import FlopCounterMode

    x = X[:4].astype(np.float32)
    model = build_model(ModelConfig(torch=f"{MODELS}:Tangled"), 0, [x], Y[:4])
    weights = {each.name: model.initial(each) for each in (*model.parameters, *model.state)}
    gradients = {each.name: np.empty(each.shape) for each in model.parameters}
    flops = {}
    for split in (False, True):
        stage, fills = model.stage(range(len(model.layers)), split), []
        outputs, tape = stage.forward(weights, Activations((x,)), PassContext((0,)))
        with FlopCounterMode(display=False) as counter:
            stage.backward(tape, model.loss(outputs, Y[:4], 4)[1], fills.append, PassContext((0,)))
            at_once = counter.get_total_flops()
            for fill in fills:
                fill(gradients)
        flops[split] = (at_once, counter.get_total_flops())
    assert flops[True][0] < 0.7 * flops[True][1] == 0.7 * flops[False][0]


def test_a_model_lets_go_of_its_own_weights():
    model = build_model(
        ModelConfig(torch=f"{MODELS}:Tangled"), 0, [X[:3].astype(np.float32)], Y[:3]
    )
    storage = torch.multiprocessing.reductions.StorageWeakRef(
        model._module.head.weight.untyped_storage()
    )
    model.release()
    assert storage.expired()


@pytest.mark.parametrize(
    ("name", "tables", "message"),
    [
        ("not_a_module", {}, r"models.py, line \d+\) returned list"),
        ("missing", {}, "has no function 'missing'"),
        ("too_narrow", {}, "cannot take"),
        ("Branching", {}, r"(?s)cannot be traced.*line \d+: if x.sum\(\) > 0.*Sequential"),
        ("Adversarial", {}, "gives body.weight another gradient"),
        ("Tangled", {"workers": [worker(2, cuts=["secnod"])]}, "Did you mean 'second'"),
        ("Tangled", {"pipeline": {"schedule": "pipedream"}}, "first.weight cannot be tied"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_with_the_cause(tmp_path, name, tables, message):
    with pytest.raises(InputError, match=message):
        simulated(tmp_path, model=users(name), **tables)


@pytest.mark.parametrize(
    ("source", "message"),
    [("\nimport no_such_thing", "line 2: import no_such_thing"), ("def build(:", "line 1")],
)
def test_a_module_that_cannot_be_imported_gets_its_line(tmp_path, source, message):
    (tmp_path / "broken.py").write_text(source)
    with pytest.raises(InputError, match=f"(?s)cannot import.*{message}"):
        simulated(tmp_path, model=users("") | {"torch": "broken:build"})
