"""The operations and memory of a model's layers, worked out from their shapes."""

import numpy as np
import pytest

from hetps._formats.job import ModelConfig
from hetps._model.build import build_model
from hetps._model.interface import Activations, PassContext
from hetps._model.memory.offload import kept_bytes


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


def test_a_pytorch_equivalent_has_the_sizes_of_the_built_in_model(tmp_path):
    (tmp_path / "equivalent.py").write_text(
        "from torch import nn\n"
        "def build(): return nn.Sequential(nn.Linear(20, 30), nn.ReLU(), nn.Linear(30, 10))\n"
    )
    ours = built_in((20,), name="mlp", sizes=(20, 30, 10)).profile
    theirs = built_in((20,), torch=f"{tmp_path}/equivalent.py:build").profile
    for column in ("operations", "kept", "leaving", "weights"):
        assert theirs.columns[column].tolist() == ours.columns[column].tolist(), column
