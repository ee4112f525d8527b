"""Batches that nest their tensors in dicts, lists and tuples."""

import pytest
import torch
from torch import nn

from hetps._core.errors import InputError

from support import X, Y, assert_close, simulated, worker


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(5, 5) for _ in range(3))

    def forward(self, x, extra):
        for block in self.blocks:
            x = block(x).tanh() * extra["scales"][0] + extra["scales"][1]
        return x


def sample(rows):
    x = torch.tensor(X[rows])
    inputs = {"x": x, "extra": {"scales": (x.cos(), x[..., :1])}}
    return inputs, {"label": torch.tensor(Y[rows]), "shift": x.sin()}


def samples():
    return [*map(sample, range(8))]


def uneven():
    return [sample(0), ({"x": X[1]}, sample(1)[1])] * 4


def loss(output, targets):
    return nn.functional.cross_entropy(output + targets["shift"], targets["label"])


def trained(folder, dataset):
    model = {"name": None, "sizes": None, "init": None}
    model |= {"torch": f"{__file__}:Scaled", "loss": f"{__file__}:loss"}
    data = {"train": None, "test": None, "dataset": f"{__file__}:{dataset}"}
    tables = {"train": {"steps": 3}, "sync": {"mode": "bsp"}, "optimizer": {"lr": 0.1}}
    return simulated(folder, [worker(3), worker(2)], model=model, data=data, **tables)


def test_nested_inputs_and_targets_train_as_in_pytorch(tmp_path):
    run = trained(tmp_path, "samples")
    torch.manual_seed(0)
    module, (inputs, targets) = Scaled().double(), sample(slice(8))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss(module(**inputs), targets).backward()
        optimizer.step()
    assert_close(run.weights, {n: each.numpy() for n, each in module.state_dict().items()})


def test_samples_with_other_keys_are_refused(tmp_path):
    with pytest.raises(InputError, match="the same keys and nesting"):
        trained(tmp_path, "uneven")
