"""Costs that come from a measured profile."""

import tomllib

import numpy as np
import pytest
import tomlkit

from hetps._cli import main
from hetps._costmodel.device import DeviceCostModel
from hetps._formats import cluster_file
from hetps._formats.job import ModelConfig
from hetps._model.build import build_model
from hetps._model.costs import OpCost

from support import FORMATS, write_job


def test_a_stored_profile_plans_its_model_and_refuses_another(tmp_path, capsys):
    words = ["plan", str(write_job(tmp_path)), "--cluster", str(FORMATS / "cluster-1.toml")]
    assert main(words) == 0
    for change in ("model.sizes=[5,7,9,3]", "model.dtype=float32"):
        job = write_job(tmp_path, model={"init": None})
        assert main(["plan", str(job), *words[2:], "--set", change]) == 2
        assert "is of another model (5 layers, 111 parameters" in capsys.readouterr().err


def test_a_profile_is_interpolated_and_carried_on_in_proportion(tmp_path):
    tables = tomllib.loads((FORMATS / "cluster-1.toml").read_text())
    profile = tables["kind"][0]["profile"]
    profile["batch_sizes"] = [2, 4, 8]
    for layer in profile["layer"]:
        layer["forward_ms"] = [3, 4, 8]
    profile["stage"]["forward_ms"] = [1, 1, 1]
    (tmp_path / "c.toml").write_text(tomlkit.dumps(tables))
    model = build_model(ModelConfig("mlp", (5, 7, 6, 3), dtype="float64"), 0, [np.zeros((3, 5))])
    device_costs = DeviceCostModel(cluster_file.load(tmp_path / "c.toml").kind[0], model.profile)
    times = [device_costs.seconds(OpCost(("forward",), range(1, 3), n)) for n in (1, 3, 6, 24)]
    assert times == pytest.approx([ms / 1e3 for ms in (7, 8, 13, 51)])
