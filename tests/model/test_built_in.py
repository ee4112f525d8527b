"""Built-in layers and models."""

import math

import numpy as np
import pytest

from hetps._formats.job import ModelConfig
from hetps._model.build import build_model
from hetps._model.built_in import layers
from hetps._model.interface import Activations, PassContext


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


@pytest.mark.parametrize(
    ("name", "depth", "parameters"), [("vgg", 19, 143_667_240), ("resnet", 152, 60_192_808)]
)
def test_the_papers_models_have_their_published_sizes(name, depth, parameters):
    settings = ModelConfig(name=name, depth=depth, classes=1000)
    model = build_model(settings, 0, [np.zeros((1, 3, 224, 224))])
    assert sum(parameter.size for parameter in model.parameters) == parameters


def test_built_in_dropout_keeps_the_mean_and_its_mask_for_the_backward_pass():
    settings = ModelConfig(name="vgg", depth=11, width=1, classes=2, dropout=0.25)
    model = build_model(settings, 0, [np.zeros((1, 1, 1, 1))])
    index = [layer.label for layer in model.layers].index("Dropout")
    stage, ones = model.stage(range(index, index + 1)), np.ones((500, 64), np.float32)
    outputs, tape = stage.forward({}, Activations((ones,)), PassContext((0, 0, 1, 0)))
    assert np.unique(outputs.arrays[0]) == pytest.approx([0, 4 / 3])
    assert outputs.arrays[0].mean() == pytest.approx(1, abs=0.02)
    assert (stage.backward(tape, (ones,), None, PassContext())[0] == outputs.arrays[0]).all()
    assert (stage.forward({}, Activations((ones,)), PassContext())[0].arrays[0] == 1).all()
