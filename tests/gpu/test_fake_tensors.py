"""PyTorch stages on fake tensors, which have a device but no values, and refuse to mix devices.

Autograd needs a real accelerator for CUDA tensors, so their backward passes are tried on "meta".
"""

import ctypes
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from hetps._formats import references
from hetps._formats.job import ModelConfig
from hetps._model.interface import Activations, PassContext
from hetps._model.pytorch import model as model_module
from hetps._model.pytorch import stage as stage_module
from hetps._model.pytorch import units
from hetps._model.pytorch.criterion import Criterion

import models
from support import X, Y

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")

TOKENS = np.arange(24).reshape(4, 6) % 11
CUDA, META = 1, 14  # Of c10::DeviceType.


@pytest.fixture(autouse=True)
def device_guard():
    """A PyTorch without CUDA cannot even index its tensors. It borrows the idle guard of "meta"."""
    c10 = ctypes.CDLL(Path(torch.__file__).parent / "lib/libc10.so")
    guards = (ctypes.c_void_p * 16).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    own = guards[CUDA]
    yield lambda: guards.__setitem__(CUDA, own or guards[META])
    guards[CUDA] = own


@pytest.fixture
def devices_of_a_step(monkeypatch, device_guard):
    def run(device, make, x, y, **keys):
        """Of all that the stages pass on, with a cut after every third layer."""
        x = x.astype(np.float32) if x.dtype.kind == "f" else x
        with references.passing({"model.torch": make}):
            config = ModelConfig(torch=references.FROM_PYTHON, **keys)
            model = model_module.TorchModel(config, 0, [x], y)
        model.ignores_labels, model._dense, layers = False, {}, len(model.layers)
        arrays = {name: torch.tensor(each) for name, each in model.scratch_weights().items()}
        arrays |= {"x": torch.tensor(x), "y": torch.tensor(y)}
        with monkeypatch.context() as patch, FakeTensorMode(allow_non_fake_inputs=True):
            device_guard()
            for module in (stage_module, model_module):  # A tensor stands for a CuPy array too.
                patch.setattr(module, "as_tensor", torch.Tensor.detach)
                patch.setattr(module, "view", torch.Tensor.detach)
            patch.setattr(stage_module, "is_absent", lambda tensor: tensor.dtype == torch.bool)
            patch.setattr(torch.cuda, "default_generators", [torch.Generator()])
            fakes = {
                n: torch.empty(a.shape, dtype=a.dtype, device=device) for n, a in arrays.items()
            }
            stages = [model.stage(range(n, min(n + 3, layers))) for n in range(0, layers, 3)]
            values, saved, seen, context = Activations((fakes["x"],)), [], [], PassContext((0,))
            for stage in stages:
                values, own = stage.forward(fakes, values, context)
                saved.append(own)
                seen += values.arrays
            if device == "meta":
                total, grads, _ = model.loss(values, fakes["y"], len(y))
                for stage in reversed(stages):
                    grads = stage.backward(saved.pop(), grads, lambda fill: fill(fakes), context)
                    seen += [total, *grads]
        return {str(tensor.device) for tensor in seen}

    return run


class Positions(nn.Module):
    """Makes tensors of its own, and keeps one that is neither a parameter nor a buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.last, self.scale = nn.Linear(5, 4), nn.Linear(4, 3), torch.ones(4)

    def forward(self, x):
        x = self.first(x) + torch.arange(4, device=x.device) + torch.tensor([1.0, 2, 3, 4])
        return self.last(x * self.scale)


@pytest.mark.parametrize("device", ["cuda:0", "meta"])
@pytest.mark.parametrize(
    ("make", "x", "y"),
    [
        (models.Tangled, X[:4], Y[:4]),
        (models.noisy, X[:4], Y[:4]),
        (Positions, X[:4], Y[:4]),
        (models.lenet, np.resize(X, (4, 3, 8, 8)), Y[:4]),
    ],
)
def test_no_tensor_of_a_stage_stays_on_the_cpu(device, make, x, y, devices_of_a_step):
    assert devices_of_a_step(device, make, x, y) == {device}


@pytest.mark.slow
def test_nor_does_one_of_a_transformer(devices_of_a_step):
    loss = f"{models.__file__}:next_token_loss"
    assert devices_of_a_step("cuda:0", models.tiny_gpt2, TOKENS, TOKENS, loss=loss) == {"cuda:0"}


def test_a_loss_modules_weights_follow_the_targets():
    with references.passing({"model.loss": nn.CrossEntropyLoss(torch.ones(3), reduction="sum")}):
        criterion = Criterion(references.FROM_PYTHON)
    with FakeTensorMode(allow_non_fake_inputs=True):
        scores, labels = torch.empty(4, 3, device="meta"), torch.empty(4, dtype=int, device="meta")
        assert criterion(scores, labels, divisor=4).value.device.type == "meta"


def test_a_tensor_left_on_the_cpu_would_be_caught(devices_of_a_step, monkeypatch):
    monkeypatch.setattr(units, "arguments_on", lambda node, device: (node.args, node.kwargs))
    with pytest.raises(RuntimeError, match="device"):
        devices_of_a_step("cuda:0", Positions, X[:4], Y[:4])
