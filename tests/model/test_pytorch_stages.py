"""PyTorch modules as stages."""

import runpy
import textwrap

import pytest
import torch
from torch import nn

import models
import reference
from support import START, X, Y, assert_close, scratch, simulated, worker


def torch_model(folder, layers):
    source = f"""
        from torch import nn
        drawn_on_import = nn.Linear(5, 5)
        def build():
            return nn.Sequential({layers})
    """
    (folder / "users_model.py").write_text(textwrap.dedent(source))
    return {"name": None, "sizes": None, "torch": "users_model:build", "init": None}


def test_the_shapes_may_change_from_one_minibatch_to_the_next(tmp_path):
    source = """
        import torch
        from torch import nn
        def build():
            pooled = [nn.AdaptiveAvgPool1d(1), nn.Flatten()]
            return nn.Sequential(nn.Conv1d(1, 4, 2), nn.Tanh(), nn.Conv1d(4, 3, 1), *pooled)
        def samples():
            return [(torch.arange(n, n + 2 + n // 4).double().sin(), n % 3) for n in range(20)]
        def pad(items):
            x, y = zip(*items)
            return nn.utils.rnn.pad_sequence(x, batch_first=True)[:, None], torch.tensor(y)
    """
    (tmp_path / "users_model.py").write_text(textwrap.dedent(source))
    model = {"name": None, "sizes": None, "init": None, "torch": "users_model:build"}
    data = {"train": None, "test": None, "dataset": "users_model:samples"}
    data["collate"] = "users_model:pad"
    keys = {"model": model, "data": data, "train": {"steps": 5}, "sync": {"mode": "bsp"}}
    run = simulated(tmp_path, [worker(3, cuts=[1, 3])], **keys)
    own = runpy.run_path(tmp_path / "users_model.py")
    torch.manual_seed(0)
    equivalent = own["build"]().double()
    optimizer = torch.optim.SGD(equivalent.parameters(), 0.05)
    for first in range(0, 20, 4):
        x, y = own["pad"](own["samples"]()[first : first + 4])
        optimizer.zero_grad()
        nn.functional.cross_entropy(equivalent(x), y).backward()
        optimizer.step()
    assert_close(
        run.weights, {name: value.numpy() for name, value in equivalent.state_dict().items()}
    )


@pytest.mark.parametrize("name", ["equivalent", "own_layers", "Traced"])
def test_a_module_under_wsp_equals_the_serial_loop(tmp_path, name):
    """The first runs on built-in layers, and the others through autograd."""
    model = {"name": None, "sizes": None, "torch": f"{models.__file__}:{name}"}
    tables = [worker(3), worker(2)]
    if name != "Traced":
        tables = [worker(3, cuts=[1, 2]), worker(2, cuts=[3])]
    run = simulated(tmp_path, tables, model=model, sync={"D": 1, "deterministic": True})
    sees = reference.least_seen(3, 3, 1, workers=2)
    assert_close(run.weights, reference.stale_sgd(START, X, Y, [4, 4], 12, sees, lr=0.05))


def test_dropout_replays_and_does_not_depend_on_the_cuts():
    def weights(cuts):
        with scratch() as folder:
            layers = "nn.Flatten(), nn.Linear(5, 9), nn.Dropout(), nn.Linear(9, 3), nn.Tanh()"
            run = simulated(
                folder,
                [worker(3, cuts=cuts, count=2)],
                model=torch_model(folder, layers),
                sync={"deterministic": True},
            )
            assert run.failures() == {}
            return run.weights

    assert_close(weights([1, 4]), weights([2, 3]))


def test_a_linear_layer_with_a_hook_still_runs_in_pytorch(tmp_path):
    (tmp_path / "hooked.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    first = nn.Linear(5, 7)\n"
        "    first.register_full_backward_pre_hook(lambda module, errors: (0 * errors[0],))\n"
        "    return nn.Sequential(first, nn.ReLU(), nn.Linear(7, 6), nn.ReLU(), nn.Linear(6, 3))\n"
    )
    model = {"name": None, "sizes": None, "torch": "hooked:build"}
    weights = simulated(tmp_path, [worker()], model=model).weights
    assert [name for name in START if (weights[name] == START[name]).all()] == [
        "0.weight",
        "0.bias",
    ]
