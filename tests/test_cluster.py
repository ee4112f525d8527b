"""Cluster files, and what they make of a model's layers."""

import math
import tomllib

import numpy as np
import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st

from hetps._cli import main
from hetps._cli.init import TEMPLATES
from hetps._core.units import Bytes, Flops, Rate, Seconds
from hetps._costmodel.device import DeviceCostModel
from hetps._formats import cluster_file
from hetps._formats.job import ModelConfig
from hetps._model.build import build_model
from hetps._model.built_in import layers
from hetps._model.costs import OpCost
from hetps._model.interface import Activations, PassContext
from hetps._model.memory.offload import kept_bytes

from support import ROOT, WIRE, write_cluster, write_job

FORMATS = ROOT / "tests/formats"


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Bytes, "12 GiB", 12 * 2**30),
        (Bytes, "12gb", 12e9),
        (Rate, "56 Gbit/s", 7e9),
        (Rate, "56 Gb/s", 7e9),
        (Rate, "56 GB/s", 56e9),
        (Rate, "1gbps", 125e6),
        (Flops, " 14.9\N{NO-BREAK SPACE}tflops ", 14.9e12),
        (Flops, "2e3 GFLOP/s", 2e12),
        (Seconds, ".5 \N{GREEK SMALL LETTER MU}s", 5e-7),
        (Seconds, "0 ms", 0),
    ],
)
def test_quantities_are_read_as_people_write_them(kind, text, value):
    assert kind.parse(text) == pytest.approx(value)


@given(st.sampled_from([Bytes, Rate, Flops, Seconds]), st.floats(1, 1e20))
def test_a_quantity_reads_back_as_it_was_written(kind, value):
    assert kind.parse(str(kind(value))) == pytest.approx(value, rel=1e-3)


def host(name, **keys):
    return {"name": name, "devices": ["fast"], "inside": WIRE, "network": WIRE, **keys}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"host": [host("a"), host("b", network=None)]}, "the link between b and a is missing"),
        ({"host": [host("a", inside=None)]}, "host a lacks the link between its ranks"),
        ({"host": [host("a", inside=WIRE | {"bandwidth": "9 GX/s"})]}, "unit 'GX/s' is unknown"),
        ({"host": [host("a", inside=WIRE | {"bandwidth": "9 gb/s"})]}, "may be bits or bytes"),
        ({"host": [host("a", inside=WIRE | {"bandwidth": "0 GB/s"})]}, "out of range"),
        ({"host": [host("a", inside=WIRE | {"bandwidth": "1,5 GB/s"})]}, "not a number with"),
        ({"host": [host("a", inside=WIRE | {"latency": 5})]}, "host[0].inside.latency: '5' is not"),
        ({"host": [host("a", devices=["fsat"])]}, "Did you mean 'fast'?"),
        ({"host": [host("a", devices=[])]}, "no host has a device"),
        ({"host": [host("a", count=2), host("a-2")]}, "more than one host a-2"),
        ({"host": [host("a", count=60_000, devices=["fast"] * 2)]}, "over 65,536 devices"),
        ({"host": [host("a", constraint="x\nrm y")]}, "host[0].constraint must be"),
        ({"host": [host("a", partition="x --mem=1")]}, "host[0].partition must be"),
        ({"host": [host("a\n")]}, "host[0].name must be"),
        ({"kind": [{"name": "fast", "device": "cpu", "gres": "gpu\n"}]}, "kind[0].gres must be"),
        ({"host": [host("a", flops="1 TFLOPS")]}, "It belongs under [[kind]]"),
        ({"host": host("a")}, "write [[host]] with double brackets"),
        ({"link": [WIRE | {"between": ["a", "c"]}]}, "unknown host 'c'"),
        ({"kind": [{"name": "fast", "device": "cpu"}]}, "kind fast has no speed"),
        ({"format": 2}, "from a later hetps"),
    ],
)
@pytest.mark.parametrize("command", [["plan"], ["train", "--simulate"], ["sweep"]])
def test_a_faulty_cluster_is_refused_before_anything_runs(
    tmp_path, capsys, command, tables, message
):
    job, cluster = write_job(tmp_path), write_cluster(tmp_path, **tables)
    assert main([*command, str(job), "--cluster", str(cluster), "--out", str(tmp_path / "o")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "o").exists()


def test_init_writes_a_cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["init", "cluster"]) == 0
    names = [host.name for host in cluster_file.load(tmp_path / "cluster.toml").host]
    assert names == ["big", "small-1", "small-2"]
    assert (tmp_path / "cluster.toml").read_bytes() == TEMPLATES["cluster"].read_bytes()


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


def built_in(shape, **keys):
    example = [np.zeros((3, *shape), np.float32)]
    return build_model(ModelConfig(classes=10, **keys), 0, example, np.zeros(3, int))


@pytest.mark.parametrize(
    ("shape", "keys"),
    [
        ((20,), {"name": "mlp", "sizes": (20, 30, 40, 10)}),
        ((3, 32, 32), {"name": "vgg", "depth": 11, "width": 4, "batch_norm": True, "dropout": 0.5}),
        ((3, 72, 72), {"name": "resnet", "depth": 50, "width": 4}),
    ],
)
def test_the_memory_worked_out_from_shapes_is_what_a_real_tape_holds(shape, keys):
    model, x = built_in(shape, **keys), np.ones((16, *shape), np.float32)
    counted = kept_bytes(
        model.stage(range(len(model.layers))), model.scratch_weights(), Activations((x,))
    )
    assert 16 * model.profile.columns["kept"].sum() == pytest.approx(sum(counted), rel=0.01)
    values, weights = Activations((x,)), model.scratch_weights()
    for index, size in enumerate(model.profile.sizes):
        values, _ = model.stage(range(index, index + 1)).forward(weights, values, PassContext())
        assert values.arrays[0].nbytes == 16 * size.leaving


@pytest.mark.parametrize(("name", "depth", "published"), [("vgg", 19, 19.6), ("resnet", 152, 11.5)])
def test_the_operations_are_the_published_multiply_adds(name, depth, published):
    model = built_in((3, 224, 224), name=name, depth=depth, dropout=0.5 * (name == "vgg"))
    assert model.profile.columns["operations"].sum() / 2e9 == pytest.approx(published, rel=0.01)


def test_a_pytorch_twin_has_the_sizes_of_the_built_in_model(tmp_path):
    (tmp_path / "twin.py").write_text(
        "from torch import nn\n"
        "def build(): return nn.Sequential(nn.Linear(20, 30), nn.ReLU(), nn.Linear(30, 10))\n"
    )
    ours = built_in((20,), name="mlp", sizes=(20, 30, 10)).profile
    theirs = built_in((20,), torch=f"{tmp_path}/twin.py:build").profile
    for column in ("operations", "kept", "leaving", "weights"):
        assert theirs.columns[column].tolist() == ours.columns[column].tolist(), column


def test_a_convolution_in_groups_of_samples_gives_the_same_numbers(monkeypatch):
    def passes():
        conv, random = layers.Conv2d("c", (3, 6, 6), 4, 3, 2, True), np.random.default_rng(0)
        weights = {tensor.name: random.normal(size=tensor.shape) for tensor in conv.tensors}
        gradients = {name: np.full_like(values, math.nan) for name, values in weights.items()}
        y, saved = conv.forward(weights, random.normal(size=(5, 3, 6, 6)), PassContext())
        return y, conv.backward(saved, y, lambda fill: fill(gradients)), *gradients.values()

    whole = passes()
    monkeypatch.setattr(layers, "MOST_UNFOLDED", 2 * 27 * 9)
    for grouped, expected in zip(passes(), whole, strict=True):
        np.testing.assert_allclose(grouped, expected, atol=1e-10)
