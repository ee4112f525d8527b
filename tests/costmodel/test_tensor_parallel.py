"""The choice of how to split a stage."""

import itertools
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetps._costmodel.tensor_parallel import TensorParallelCostModel
from hetps._costmodel.topology import Topology
from hetps._costmodel.workload import StageWorkload
from hetps._formats import cluster_file
from hetps._formats.job import ModelConfig
from hetps._model.build import build_model
from hetps._model.tensor_parallel.types import TYPES, products
from hetps._pipeline.registry import SCHEDULES
from hetps._pipeline.schedule import Pipeline
from hetps._planner.plan import Constraints, plan
from hetps._train import job_file
from hetps._train.folder import RunFolder
from hetps._train.simulate import prepare_simulation, simulate

from support import KINDS, WIRE, scratch, write_cluster, write_job

IMAGES = {"name": "synthetic", "shape": [3, 8, 8], "train": None, "test": None, "classes": 3}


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
    workload, layers = StageWorkload(Pipeline(SCHEDULES["1f1b"], 1, 1), False, 2, 1), range(3, 5)
    placements, samples = (
        topology.devices[: random.integers(2, 4)],
        int(random.choice([4, 64, 512])),
    )
    costs = TensorParallelCostModel(topology, placements, workload, samples)
    graph = [(n, node) for n in layers for node in costs.graphs[n] or [None]]
    names = [each.name for n in layers for each in products(costs.graphs[n])]

    def total(ratio, types):
        seconds, layout = total_by_hand(ratio, graph, types, 0)
        return seconds + ratio.change(costs.crossing[layers.stop])[layout, 0]

    for ratio in costs.ratios[-1:]:
        every = (
            dict(zip(names, each, strict=True))
            for each in itertools.product(TYPES, repeat=len(names))
        )
        best = min(total(ratio, types) for types in every)
        assert total(ratio, ratio.types(layers)) == pytest.approx(best)
        assert ratio.stages[layers.start, layers.stop] == pytest.approx(best)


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
    real, meta = (
        simulate(prepare_simulation(job, cluster, only), RunFolder(tmp_path / str(only)))["seconds"]
        for only in (False, True)
    )
    assert meta == pytest.approx(real, rel=0.1)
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
    simulate(prepare_simulation(found.job, cluster, timing_only=True), RunFolder(tmp_path / "run"))
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert max(summary["memory_predicted"]) <= 20e6
    assert math.isclose(
        summary["samples_per_second"], found.job.plan.samples_per_second, rel_tol=0.1
    )
