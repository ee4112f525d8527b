"""hetps against torch.optim, and PyTorch modules as stages."""

import runpy
import textwrap

import pytest
import torch
from torch import nn

import reference
from support import START, X, Y, assert_close, scratch, simulated, worker

OPTIMIZERS = [
    ({"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}, torch.optim.SGD),
    ({"name": "adam"}, torch.optim.Adam),
    (
        {"name": "adam", "lr": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-4},
        torch.optim.Adam,
    ),
    ({"name": "adamw"}, torch.optim.AdamW),
]
TWIN = "nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Linear(7, 6), nn.ReLU(), nn.Linear(6, 3)"


def plain_pytorch(make_optimizer, make_scheduler=None, batch_size=11, clip=None):
    twin = nn.Sequential(
        nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 6), nn.ReLU(), nn.Linear(6, 3)
    ).double()
    twin.load_state_dict({name: torch.tensor(value) for name, value in START.items()})
    optimizer, deal = make_optimizer(twin.parameters()), reference.rounds(len(Y), [batch_size])
    scheduler = make_scheduler and make_scheduler(optimizer)
    for _ in range(12):
        (rows,) = next(deal)
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(torch.tensor(X[rows])), torch.tensor(Y[rows])).backward()
        if clip:
            nn.utils.clip_grad_norm_(twin.parameters(), clip)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return {name: value.numpy() for name, value in twin.state_dict().items()}


def torch_model(folder, layers, init=None):
    source = f"""
        from torch import nn
        drawn_on_import = nn.Linear(5, 5)
        def build():
            return nn.Sequential({layers})
    """
    (folder / "users_model.py").write_text(textwrap.dedent(source))
    return {"name": None, "sizes": None, "torch": "users_model:build", "init": init}


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble"])
@pytest.mark.parametrize(("servers", "clip"), [(0, 0.6), (2, 0.6), (0, None)])
@pytest.mark.parametrize(("settings", "kind"), OPTIMIZERS)
def test_bsp_equals_torch_optim(tmp_path, settings, kind, servers, clip, schedule):
    run = simulated(
        tmp_path,
        [worker(2, batch_size=8), worker(1 if schedule == "interleaved" else 3, batch_size=3)],
        optimizer=settings | {"clip_norm": clip},
        sync={"servers": servers},
        pipeline={"schedule": schedule, "microbatches": 3},
    )
    arguments = {key: value for key, value in settings.items() if key != "name"}
    assert_close(run.weights, plain_pytorch(lambda p: kind(p, **arguments), clip=clip))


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
    twin = own["build"]().double()
    optimizer = torch.optim.SGD(twin.parameters(), 0.05)
    for first in range(0, 20, 4):
        x, y = own["pad"](own["samples"]()[first : first + 4])
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(x), y).backward()
        optimizer.step()
    assert_close(run.weights, {name: value.numpy() for name, value in twin.state_dict().items()})


@pytest.mark.parametrize(("settings", "kind"), OPTIMIZERS)
def test_one_worker_without_delay_equals_torch_optim(tmp_path, settings, kind):
    run = simulated(tmp_path, [worker(2, batch_size=11)], optimizer=settings, pipeline={"Nm": 1})
    arguments = {key: value for key, value in settings.items() if key != "name"}
    assert_close(run.weights, plain_pytorch(lambda parameters: kind(parameters, **arguments)))


@pytest.mark.parametrize("shape", ["constant", "linear", "cosine"])
def test_learning_rate_schedules_equal_pytorchs(tmp_path, shape):
    def scheduler(optimizer):
        kinds = torch.optim.lr_scheduler
        warm_up = kinds.LinearLR(optimizer, 1 / 4, 1, total_iters=3)
        decay = {
            "constant": lambda: kinds.ConstantLR(optimizer, 1),
            "linear": lambda: kinds.LinearLR(optimizer, 1, 0, total_iters=8),
            "cosine": lambda: kinds.CosineAnnealingLR(optimizer, 8),
        }[shape]()
        return kinds.SequentialLR(optimizer, [warm_up, decay], [4])

    optimizer = {"lr": 0.3, "lr_schedule": shape, "warmup_steps": 4}
    run = simulated(tmp_path, [worker(batch_size=11)], optimizer=optimizer, sync={"mode": "bsp"})
    assert_close(run.weights, plain_pytorch(lambda p: torch.optim.SGD(p, 0.3), scheduler))


def test_a_sequential_under_wsp_equals_the_serial_loop(tmp_path):
    model = torch_model(tmp_path, TWIN, init="start.safetensors")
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
