"""Stages that several devices share, against one device."""

import itertools
import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetps._cli import main
from hetps._comm.transport.base import Topic
from hetps._comm.transport.simulated import Simulation
from hetps._costmodel.tensor_parallel import TensorParallelCostModel
from hetps._costmodel.topology import Topology
from hetps._costmodel.workload import StageWorkload
from hetps._formats import cluster_file
from hetps._formats.job import ModelConfig
from hetps._model.build import build_model
from hetps._model.tensor_parallel.types import TYPES, Split, portions, products
from hetps._pipeline.schedules.built_in import SCHEDULES
from hetps._planner.plan import Constraints, plan
from hetps._train import job_file
from hetps._train.simulate import prepare_simulation, simulate

import models
import reference
from support import (
    KINDS,
    START,
    WIRE,
    X,
    Y,
    assert_close,
    scratch,
    simulated,
    worker,
    write_cluster,
    write_job,
)

PAIRS = list(itertools.product(TYPES, repeat=2))
OWN = {"name": None, "sizes": None, "init": None}
IMAGES = {"name": "synthetic", "shape": [3, 8, 8], "train": None, "test": None, "classes": 3}


def tp_group(*shares, **keys):
    return {"devices": [["cpu"] * len(shares)], "shares": [[*shares]], **keys}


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
        if sending and route[2] // 2 % len(Topic) == Topic.PLAN:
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


@pytest.mark.parametrize("schedule", SCHEDULES)
@settings(max_examples=8)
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
    if schedule == "interleaved":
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


@pytest.mark.parametrize("mode", ["bsp", "groups", "wsp"])
def test_a_split_run_can_come_to_rest_early_and_go_on(tmp_path, mode):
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


def total_by_hand(ratio, graph, types, layout):
    """The seconds of these types, layer by layer, and the layout that they end in."""
    seconds = 0
    for index, node in graph:
        if hasattr(node, "body"):
            (body, joined), (shortcut, other) = (
                total_by_hand(ratio, [(index, n) for n in branch], types, layout)
                for branch in node[:2]
            )
            seconds, layout = (
                seconds + body + shortcut + ratio.change(node.leaving)[other, joined],
                joined,
            )
        elif node is None:
            seconds += ratio.layer(index)[layout, layout]
        else:
            takes, gives = TYPES[types[node.name]]
            seconds += ratio.change(node.entering)[layout, takes] + ratio.product(
                node, types[node.name], index
            )
            layout = gives
    return seconds, layout


@settings(max_examples=12)
@given(st.integers(0, 10**6))
def test_the_choice_of_types_is_that_of_brute_force_through_residual_branches(seed):
    random = np.random.default_rng(seed)
    settings_ = ModelConfig("resnet", depth=8, width=int(random.choice([4, 64, 256])), classes=10)
    model = build_model(settings_, 0, [np.zeros((3, 3, *[random.choice([2, 8])] * 2), np.float32)])
    wire = WIRE | {"bandwidth": f"{10 ** random.uniform(3, 7):f} B/s"}
    with scratch() as folder:
        hosts = [{"name": "a", "devices": ["fast", "slow", "fast"], "inside": wire}]
        topology = Topology(cluster_file.load(write_cluster(folder, host=hosts)), model.profile)
    workload, layers = StageWorkload("1f1b", 1, 1, False, 2, 1), range(3, 5)
    placements, samples = (
        topology.devices[: random.integers(2, 4)],
        int(random.choice([4, 64, 512])),
    )
    splitter = TensorParallelCostModel(topology, placements, workload, samples, Split((), {}))
    graph = [(n, node) for n in layers for node in splitter.graphs[n] or [None]]
    names = [each.name for n in layers for each in products(splitter.graphs[n])]

    def total(ratio, types):
        seconds, layout = total_by_hand(ratio, graph, types, 0)
        return seconds + ratio.change(splitter.crossing[layers.stop])[layout, 0]

    for ratio in splitter.ratios[-1:]:
        every = (
            dict(zip(names, each, strict=True))
            for each in itertools.product(TYPES, repeat=len(names))
        )
        best = min(total(ratio, types) for types in every)
        assert total(ratio, ratio.types(layers)) == pytest.approx(best)
        assert ratio.stages[layers.start, layers.stop] == pytest.approx(best)


@given(st.integers(0, 40), st.lists(st.floats(0.01, 9), min_size=1, max_size=5))
def test_portions_cover_everything_once_and_leave_nobody_out(size, shares):
    parts = [range(size)[part] for part in portions(size, shares)]
    assert [n for part in parts for n in part] == [*range(size)]
    assert all(parts) or size < len(shares)


WIDE = {"model": {"sizes": [5, 1200, 1200, 3], "init": None}, "data": IMAGES | {"shape": [5]}}


def test_a_faster_device_gets_a_larger_share_and_timing_only_agrees(tmp_path):
    job = job_file.load(
        write_job(
            tmp_path,
            [{"devices": [["cpu"] * 2], "kinds": [["fast", "slow"]]}],
            sync={"mode": "bsp"},
            train={"steps": 2},
            **WIDE,
        )
    )
    cluster = cluster_file.load(write_cluster(tmp_path))
    real, ghost = (
        simulate(prepare_simulation(job, cluster, only), tmp_path / str(only))["seconds"]
        for only in (False, True)
    )
    assert ghost == pytest.approx(real, rel=0.1)
    (table,) = job_file.load(tmp_path / "True/job.toml").worker
    assert table.shares[0] == pytest.approx((0.8, 0.2), abs=0.01)
    assert table.splits["2"] != "I"


def test_the_planner_splits_a_layer_that_fits_on_no_device(tmp_path):
    kinds = [kind | {"memory": "20 MB"} for kind in KINDS]
    cluster = cluster_file.load(write_cluster(tmp_path, kind=kinds))
    found = plan(
        job_file.load(write_job(tmp_path, sync={"mode": "bsp"}, **WIDE)), cluster, Constraints()
    )
    assert found.job.has_splits
    simulate(prepare_simulation(found.job, cluster, timing_only=True), tmp_path / "run")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert max(summary["memory_predicted"]) <= 20e6
    assert math.isclose(
        summary["samples_per_second"], found.job.plan.samples_per_second, rel_tol=0.1
    )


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
