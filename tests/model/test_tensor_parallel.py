"""Stages that several devices share, against one device."""

import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetps._cli import main
from hetps._comm.transport.base import PLAN, Topic
from hetps._comm.transport.simulated import Simulation
from hetps._formats.job import ModelConfig
from hetps._model.build import build_model
from hetps._model.tensor_parallel.types import TYPES, portions, products
from hetps._pipeline.registry import SCHEDULES

import models
import reference
from support import CHUNKED, START, X, Y, assert_close, scratch, simulated, worker, write_job

PAIRS = list(itertools.product(TYPES, repeat=2))
OWN = {"name": None, "sizes": None, "init": None}
IMAGES = {"name": "synthetic", "shape": [3, 8, 8], "train": None, "test": None, "classes": 3}


def tp_group(*shares, **keys):
    return {"devices": [["cpu"] * len(shares)], "shares": [[*shares]], **keys}


@pytest.mark.slow
@pytest.mark.parametrize("shares", [(1, 3), (2, 1, 4)])
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_every_change_of_type_gives_one_devices_gradients(tmp_path, first, second, shares):
    table = tp_group(*shares, splits={"0": first, "2": second, "4": first}, batch_size=7)
    run = simulated(tmp_path, [table], sync={"mode": "bsp"}, pipeline={"microbatches": 2})
    assert_close(run.weights, reference.delayed_descent(START, X, Y, [7], 12, lambda *_: 1, 0.05))
    assert run.failures() == {}


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_the_bytes_on_the_wire_are_those_of_accpars_table(tmp_path, monkeypatch, first, second):
    fetched, post = Counter(), Simulation.post

    def count(simulation, buffer, route, sending):
        if sending and route[2] % (2 * Topic.COUNT) == PLAN.tag():
            fetched[route[1]] += buffer.nbytes // 8
        return post(simulation, buffer, route, sending)

    monkeypatch.setattr(Simulation, "post", count)
    # An identity in front gives the samples a gradient, as they would have in a later stage.
    layers = "nn.Identity(), nn.Linear(16, 40), nn.ReLU(), nn.Linear(40, 24)"
    (tmp_path / "net.py").write_text(
        f"from torch import nn\ndef build(): return nn.Sequential({layers})"
    )
    simulated(
        tmp_path,
        [tp_group(3, 1, splits={"1": first, "3": second}, batch_size=8)],
        model=OWN | {"torch": "net:build"},
        data=IMAGES | {"shape": [16]},
        train={"steps": 1},
        pipeline={"schedule": "1f1b", "microbatches": 1},
    )
    x, hidden, y = (8 * width for width in (16, 40, 24))
    for device, (a, b) in enumerate([(3 / 4, 1 / 4), (1 / 4, 3 / 4)]):
        F = E = hidden
        between = {
            "I": {"I": 0, "II": a * b * (F + E), "III": b * F},
            "II": {"I": b * E, "II": b * E, "III": 0},
            "III": {"I": a * b * (F + E), "II": 0, "III": b * F},
        }[first][second]
        within = {"I": 16 * 40, "II": hidden, "III": x}[first]
        within += {"I": 40 * 24, "II": y, "III": hidden}[second]
        # The stage's input and output are the leader's, and it lends the biases.
        theirs = 1 / 4
        entering = x * (theirs if first != "III" else device)
        leaving = y * (theirs if second != "II" else device)
        assert fetched[device] == between + within + entering + leaving + 40 + 24


@st.composite
def split_workers(draw):
    tables = []
    for _ in range(draw(st.integers(1, 2))):
        cuts = draw(st.sampled_from([[], [2], [1, 4]]))
        widths = [draw(st.integers(1, 3)) for _ in range(len(cuts) + 1)]
        table = {"devices": [["cpu"] * n for n in widths], "cuts": cuts}
        table["batch_size"] = draw(st.integers(1, 9))
        if max(widths) > 1:
            table["shares"] = [
                draw(st.lists(st.integers(1, 5), min_size=n, max_size=n)) for n in widths
            ]
            table["splits"] = draw(st.sampled_from([*TYPES]))
        tables.append(table)
    return tables


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES)
@settings(max_examples=6)
@given(
    tables=split_workers(),
    mode=st.sampled_from(["wsp", "wsp", "asp"]),
    clip=st.sampled_from([None, 0.7]),
    memory=st.sampled_from([{}, {"recompute": True}, {"swap": True}]),
    order=st.integers(0, 999),
)
def test_splits_work_under_every_schedule_beside_workers_that_split_otherwise(
    schedule, tables, mode, clip, memory, order
):
    if schedule in CHUNKED:
        tables = [
            {"devices": [["cpu"] * 2, "cpu"], "cuts": [1, 2, 4], "batch_size": 5},
            worker(batch_size=3),
        ]
    clip, exact = None if schedule == "pipedream" else clip, mode == "wsp"
    keys = {"sync": {"mode": mode, "D": 1, "deterministic": exact, "servers": 2}, "memory": memory}
    keys |= {
        "optimizer": {"momentum": 0.5, "clip_norm": clip},
        "train": {"steps": 7, "eval_every": 2},
    }
    with scratch() as folder:
        run = simulated(
            folder,
            tables,
            order,
            pipeline={"schedule": schedule, "Nm": 2, "microbatches": 3},
            **keys,
        )
        assert run.failures() == {}  # The replay splits nothing.
        if exact:
            seen = {
                (v["worker"], v["minibatch"], v["parameter"].partition("[")[0]): v["sees"]
                for v in run.history.versions()
            }
            sizes = [table["batch_size"] for table in tables]
            expected = reference.stale_sgd(
                START, X, Y, sizes, 7, lambda *key: seen[key], 0.05, 0.5, clip=clip
            )
            assert_close(run.weights, expected)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["bsp", "groups", "wsp"])
def test_a_split_run_can_become_quiescent_early_and_go_on(tmp_path, mode):
    tables = [
        {"devices": ["cpu", ["cpu"] * 2], "cuts": [2], "splits": "III"},
        tp_group(1, 2, splits="II"),
    ]
    train = {"steps": 24, "eval_every": 3, "target_accuracy": 0.6}
    run = simulated(
        tmp_path, tables, train=train, optimizer={"lr": 0.3, "clip_norm": 2}, sync={"mode": mode}
    )
    assert run.failures() == {}


@pytest.mark.parametrize(
    "model",
    [
        {"name": "vgg", "depth": 11, "width": 3, "batch_norm": True},
        {"name": "resnet", "depth": 8, "width": 3},
        {"torch": f"{Path(models.__file__)}:lenet"},
    ],
    ids=["vgg", "resnet", "torch"],
)
@pytest.mark.parametrize("seed", range(3))
def test_convolutions_batch_norm_dropout_and_residuals_split_exactly(model, seed):
    keys = {"model": OWN | model, "data": IMAGES, "train": {"steps": 2, "batch_size": 5}}
    keys |= {"pipeline": {"schedule": "1f1b", "microbatches": 1}, "optimizer": {"lr": 1e-3}}
    settings_ = ModelConfig(classes=3, dropout=0.5, **model)
    built = build_model(settings_, 0, [np.zeros((3, 3, 8, 8), np.float32)], np.zeros(3, int))
    random, cut = np.random.default_rng(seed), 2 if seed else None
    names = [p.name for graph in built.profile.graphs()[cut:] for p in products(graph)]
    table = {"devices": ["cpu"] * bool(cut) + [["cpu"] * (2 + seed % 2)], "cuts": [cut] * bool(cut)}
    table["splits"] = {name: str(random.choice([*TYPES])) for name in names}
    table["shares"] = [1] * bool(cut) + [[3, 1, 2][: 2 + seed % 2]]
    with scratch() as one, scratch() as other:
        assert_close(
            simulated(one, [table], **keys).weights, simulated(other, [worker()], **keys).weights
        )


@given(st.integers(0, 40), st.lists(st.floats(0.01, 9), min_size=1, max_size=5))
def test_portions_cover_everything_once_and_leave_nobody_out(size, shares):
    parts = [range(size)[part] for part in portions(size, shares)]
    assert [n for part in parts for n in part] == [*range(size)]
    assert all(parts) or size < len(shares)


@pytest.mark.parametrize(
    ("table", "model", "message"),
    [
        (tp_group(1, 1, 1, 1, splits="III"), {}, "layer 4 has only 3 output channels for type III"),
        (
            tp_group(1, 1, splits={"9": "I"}),
            {},
            "no split stage has a linear or convolution layer '9'",
        ),
        (tp_group(1, 1, splits={"0": "IV"}), {}, "splits.0 cannot be 'IV'"),
        (
            tp_group(1, 1) | {"shares": [[1, 2, 3]]},
            {},
            "shares has 3 for stage 0, which has 2 devices",
        ),
        (worker(2, splits="I"), {}, "are for a stage of several devices"),
        (
            {"devices": ["cpu", ["cpu"] * 2, "cpu"], "cuts": [1, 2]},
            {},
            "has no linear or convolution",
        ),
        (
            tp_group(1, 1),
            OWN | {"torch": f"{models.__file__}:noisy"},
            "(2 BatchNorm1d) cannot be split",
        ),
    ],
)
def test_a_split_that_cannot_be_made_says_why(tmp_path, capsys, table, model, message):
    assert main(["train", str(write_job(tmp_path, [table], model=model)), "--dry-run"]) == 2
    assert message in capsys.readouterr().err
