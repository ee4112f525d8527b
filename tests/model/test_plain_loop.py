"""Under `bsp` with a flushing schedule, a model trains as in a plain loop, or is refused."""

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from hetps._core.errors import InputError
from hetps._formats import references
from hetps._formats.tensorfile import TensorFile
from hetps._model.pytorch import export, units

import awkward
import reference
from awkward import CLASSES, LAYERS, LOSSES, TOKENS, WIDTH
from support import CHUNKED, assert_close, crash, scratch, simulated, worker

_random = np.random.default_rng(0)
X = _random.normal(size=(24, WIDTH))
LABELS = _random.integers(CLASSES, size=len(X))
# Sample i keeps 1 + i % 5 of its tokens.
SENTENCES = _random.integers(CLASSES, size=(len(X), TOKENS))
SENTENCES[np.arange(TOKENS) > np.arange(len(X))[:, None] % TOKENS] = -100

SGD = {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.1}
ADAMW = {"name": "adamw", "lr": 0.01, "weight_decay": 0.1, "eps": 1e-4, "clip_norm": 0.5}


def around(*layers, outputs=CLASSES):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *layers, nn.Tanh(), nn.Linear(WIDTH, outputs))


def trained(folder, make, loss=None, y=LABELS, workers=None, x=X, **tables):
    np.savez(folder / "own.npz", x=x[: len(y)], y=y)
    model = {"name": None, "sizes": None, "init": None, "torch": references.FROM_PYTHON}
    model |= {"loss": references.FROM_PYTHON if loss else None} | tables.pop("model", {})
    defaults = {"train": {"steps": 3, "batch_size": 8}, "optimizer": SGD, "sync": {"mode": "bsp"}}
    with references.passing({"model.torch": make, "model.loss": loss}):
        data = {"train": "own.npz", "test": "own.npz"}
        run = simulated(folder, workers or [worker(2)], model=model, data=data, **defaults | tables)
        assert run.failures() == {}
    return run


def plain_loop(make, loss=None, y=LABELS, sizes=(8,), steps=3, optimizer=SGD):
    """The final state_dict, each round's loss, and the loss on all samples at the end."""
    torch.manual_seed(0)
    module, keys = make().double(), dict(optimizer)
    if not module.training:
        module.train()
    kind = torch.optim.AdamW if keys.pop("name", None) else torch.optim.SGD
    clip, sampler, curve = keys.pop("clip_norm", None), reference.rounds(len(y), sizes), []
    stepper = kind(module.parameters(), **keys)

    def loss_on(rows):
        value = (loss or nn.CrossEntropyLoss())(
            module(torch.tensor(X[rows])), torch.tensor(y[rows])
        )
        return value[0] / value[1] if isinstance(value, tuple) else value

    for _ in range(steps):
        stepper.zero_grad()
        (value := loss_on(np.concatenate(next(sampler)).astype(int))).backward()
        if clip:
            nn.utils.clip_grad_norm_(module.parameters(), clip)
        stepper.step()
        curve.append(value.item())
    state = {name: value.numpy().copy() for name, value in module.state_dict().items()}
    module.eval()
    return state, curve, loss_on(np.arange(len(y))).item()


def assert_equal(run, *arguments, **options):
    state, curve, _ = plain_loop(*arguments, **options)
    saved = dict(TensorFile(run.folder / "weights.safetensors"))
    assert_close(saved, state)
    assert {n: v.dtype for n, v in saved.items()} == {n: v.dtype for n, v in state.items()}
    assert [float(row["loss"] or "nan") for row in run.metrics] == pytest.approx(curve, nan_ok=True)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_trains_as_in_pytorch(tmp_path, capsys, name):
    def make():
        return around(*LAYERS[name]())

    assert_equal(trained(tmp_path, make, workers=[worker(3, cuts=[1, 2])]), make)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["norm in eval mode", "complex buffer", "buffer replaced", "reentrant checkpoint"]
)
def test_a_traced_layer_trains_as_in_pytorch(tmp_path, name):
    def make():
        return awkward.Whole(around(*LAYERS[name]()))

    assert_equal(trained(tmp_path, make), make)


@st.composite
def jobs(draw):
    names = draw(st.lists(st.sampled_from(sorted(LAYERS)), min_size=1, max_size=4))
    layers = 3 + sum(len(LAYERS[name]()) for name in names)
    schedule = draw(st.sampled_from(["gpipe", "1f1b", "zero-bubble", *CHUNKED]))
    workers = []
    for _ in range(draw(st.integers(1, 3))):
        stages = draw(st.integers(1, 2 if schedule in CHUNKED else 3))
        parts = 4 if schedule in CHUNKED and stages == 2 else stages
        cuts = draw(st.permutations(range(1, layers)))[: parts - 1]
        workers.append(worker(stages, cuts=sorted(cuts), batch_size=draw(st.sampled_from([4, 8]))))
    tables = {
        "pipeline": {"schedule": schedule, "microbatches": draw(st.integers(1, 5))},
        "sync": {"mode": "bsp", "servers": draw(st.integers(0, 2))},
        "optimizer": draw(st.sampled_from([SGD, ADAMW])),
        "memory": {"recompute": draw(st.sampled_from([None, None, "stage"]))},
    }
    return names, draw(st.sampled_from(sorted(LOSSES))), workers, tables


@settings(max_examples=20)
@given(jobs())
def test_any_model_cut_in_any_way_trains_as_in_pytorch(job):
    names, loss, workers, tables = job

    def make():
        return around(
            *(each for name in names for each in LAYERS[name]()), outputs=CLASSES * TOKENS
        )

    sizes = [table["batch_size"] for table in workers]
    y = SENTENCES[: len(X) // sum(sizes) * sum(sizes)]
    with scratch() as folder:
        run = trained(folder, make, LOSSES[loss], y, workers, **tables)
        assert_equal(run, make, LOSSES[loss], y, sizes, optimizer=tables["optimizer"])


def tagger():
    return around(outputs=CLASSES * TOKENS)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_counts_over_micro_batches_and_workers(tmp_path, name):
    y = SENTENCES.copy()
    y[:2] = -100  # A micro-batch without any target.
    run = trained(
        tmp_path, tagger, LOSSES[name], y, [worker(2, batch_size=5), worker(batch_size=3)]
    )
    assert_equal(run, tagger, LOSSES[name], y)
    at_the_end = plain_loop(tagger, LOSSES[name], y)[2] / (len(y) if name == "sum" else 1)
    assert run.summary["test_loss"] == pytest.approx(at_the_end)


@pytest.mark.parametrize("sync", [{"mode": "ssp"}, {"mode": "bsp", "combine": "sum"}])
def test_a_worker_on_its_own_divides_by_its_own_count(tmp_path, sync):
    run = trained(tmp_path, tagger, awkward.masked_pair, SENTENCES, sync=sync, optimizer=ADAMW)
    assert_equal(run, tagger, awkward.masked_pair, SENTENCES, optimizer=ADAMW)


@pytest.mark.parametrize("last", [nn.Identity, nn.Tanh])
def test_the_default_loss_leaves_out_the_label_minus_100(tmp_path, last):
    y = LABELS.copy()
    y[[0, 1, 2, 5, *range(8, 16)]] = -100  # The second round has no target at all.

    def make():
        return around() if last is nn.Identity else nn.Sequential(*around(), last())

    run = trained(tmp_path, make, None, y, [worker(2, batch_size=4, count=2)])
    assert_equal(run, make, None, y)
    (module := make().double()).load_state_dict(
        safetensors.torch.load_file(run.folder / "weights.safetensors")
    )
    right = module(torch.tensor(X)).argmax(dim=1).numpy() == y
    assert run.summary["test_accuracy"] == right.sum() / (y >= 0).sum()


def test_a_split_stage_divides_by_the_count_too(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(WIDTH, 8), nn.ReLU(), nn.Linear(8, CLASSES * TOKENS))

    split = {"devices": [["cpu", "cpu"], "cpu"], "cuts": [2], "splits": "III"}
    run = trained(tmp_path, make, LOSSES["module"], SENTENCES, [split], sync={"mode": "ssp"})
    assert_equal(run, make, LOSSES["module"], SENTENCES)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        with torch.no_grad():
            angles = torch.arange(4, device=x.device) * self.linear.bias + torch.ones(4).to(x)
        x = nn.functional.scaled_dot_product_attention(x, x, x)
        return self.linear(x.contiguous().view(len(x), -1, 4)) + angles


class LikeCuda(TorchDispatchMode):
    """Whose attention gives the heads side by side in memory."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "scaled_dot_product" in str(func):
            return result[0].transpose(1, 2).contiguous().transpose(1, 2), *result[1:]
        return result


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_model_traced_on_the_cpu_runs_on_the_stages_device(device):
    module, x = Attending(), torch.randn(3, 2, 5, 4)
    program = units.disassemble(module, [x])
    values = {name: each.to(device) for name, each in program.tensors.items()}
    values |= {units.input_name(0): x.to(device), units.DEVICE: torch.device(device)}
    with LikeCuda():
        for unit in program.units:
            unit.run(values)
    output = program.shape_output(values[units.OUTPUT])
    assert (output.device.type, output.shape) == (device, (3, 10, 4))
    assert device == "meta" or torch.allclose(output, module(x))


def test_a_traced_autocast_block_names_the_stages_device():
    class Exact(Attending):
        def forward(self, x):
            with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
                return self.linear(x) + torch.ones(4, device=x.device)

    graph = export.export(Exact(), [torch.randn(3, 4)]).graph_module
    code = "".join(part.code for part in export.subgraph_on(graph, torch.device("cuda")).modules())
    assert "autocast('cuda'" in code
    assert "cpu" not in code


def test_a_sparse_gradient(tmp_path):
    def make():
        return around(awkward.Bag())

    optimizer = {"lr": 0.1, "momentum": 0.5}
    assert_equal(trained(tmp_path, make, optimizer=optimizer), make, optimizer=optimizer)


def test_a_root_in_eval_mode_is_put_into_training_mode(tmp_path):
    def make():
        return around(nn.BatchNorm1d(WIDTH)).eval()

    run = trained(tmp_path, make, workers=[worker()])
    assert_equal(run, make)
    assert run.weights["1.num_batches_tracked"] == 3


def test_modes_outlast_an_evaluation(tmp_path):
    def make():
        return around(awkward.frozen_norm(), awkward.Annealed("anew"))

    assert_equal(
        trained(tmp_path, make, train={"steps": 3, "batch_size": 8, "eval_every": 1}), make
    )


def test_batch_norm_under_a_checkpoint_updates_its_statistics_as_in_pytorch(tmp_path):
    def make():
        return around(awkward.Checkpointed(True, nn.BatchNorm1d(WIDTH)))

    assert_equal(trained(tmp_path, make, pipeline={"microbatches": 1}), make)


def test_a_hook_on_the_sequential_itself_runs(tmp_path):
    def make():
        (module := around()).register_forward_hook(lambda _, inputs, output: 3 * output)
        return module

    assert_equal(trained(tmp_path, make), make)


def test_lazy_layers_get_their_shapes(tmp_path):
    run = trained(tmp_path, lambda: around(nn.LazyLinear(WIDTH)))
    assert run.weights["1.weight"].shape == (WIDTH, WIDTH)


@pytest.mark.parametrize("servers", [0, 2])
def test_a_resume_keeps_each_parameters_own_count_of_steps(tmp_path, servers):
    def make():
        return around(awkward.Expert(), awkward.Spectral())

    tables = {"train": {"steps": 12, "batch_size": 2}, "checkpoint": {"every_steps": 6}}
    tables |= {"optimizer": ADAMW, "sync": {"mode": "bsp", "servers": servers}}
    crash(run := trained(tmp_path, make, workers=[worker(2, count=2)], **tables), kept=1)
    assert "1.rare.weight" in (run.folder / "checkpoints/step-6/checkpoint.json").read_text()
    run = trained(tmp_path, make, workers=[worker(3, count=2)], resume=True, **tables)
    assert_equal(run, make, sizes=[4], steps=12, optimizer=ADAMW)


@pytest.mark.parametrize(
    ("layer", "name"),
    [(lambda: nn.BatchNorm1d(WIDTH), "BatchNorm1d"), (awkward.Centred, "Centred")],
)
@pytest.mark.parametrize("workers", [[worker(2)], [worker(count=2)], [worker()]])
def test_the_run_says_when_a_layer_mixes_samples_that_are_cut_apart(
    tmp_path, capsys, layer, name, workers
):
    trained(tmp_path, lambda: around(nn.Dropout(), layer()), workers=workers)
    said = capsys.readouterr().err.count(f"layer 2 ({name}) mixes the samples")
    assert said == (workers != [worker()])


def test_noise_is_not_taken_for_mixing(tmp_path, capsys):
    def make():
        attention = nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)
        return around(nn.Dropout(), nn.Unflatten(1, (3, 2)), attention, nn.Flatten())

    trained(tmp_path, make)
    assert not capsys.readouterr().err


def test_pythons_random_numbers_repeat_under_recomputation():
    def weights(recompute):
        with scratch() as folder:
            make = lambda: around(awkward.Flipping(WIDTH, WIDTH))  # noqa: E731
            return trained(folder, make, memory={"recompute": recompute}).weights

    assert_close(weights("stage"), weights(None))


def test_batch_norm_gets_fewer_micro_batches_in_a_short_round(tmp_path):
    run = trained(tmp_path, lambda: around(nn.BatchNorm1d(WIDTH)), y=LABELS[:21])
    assert run.weights["1.num_batches_tracked"] == 4 + 4 + 2


def test_a_counter_that_changes_nothing_is_only_named(tmp_path, capsys):
    def make():
        return around(awkward.Counting(0))

    assert_equal(trained(tmp_path, make), make)
    assert "attribute 1.calls" in capsys.readouterr().err


def hooked():
    (module := around())[0].weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    return module


def zero_at_first():
    """The last layer hides from the first step that the one before it is traced wrongly."""
    import models

    nn.init.zeros_((module := models.Adversarial()).head.weight)
    module.body = nn.Linear(WIDTH, 5)
    return module


def sparse_buffer():
    (module := around())[1].register_buffer("edges", torch.eye(2).to_sparse())
    return module


STRAY = nn.Parameter(torch.ones((), dtype=torch.float64))


def stray():
    (module := around())[1].register_forward_hook(lambda _, inputs, output: STRAY * output)
    return module


def shared_counter():
    return around(twice := awkward.Annealed("anew"), twice)


REFUSED = {
    "moving average": (lambda: around(awkward.Codebook("in place")), r"1\.codes.*a buffer"),
    "frozen average": (lambda: around(awkward.Codebook("frozen")), r"1\.codes.*a buffer"),
    "assigned": (lambda: awkward.Whole(around(awkward.Codebook("assigned"))), r"1\.codes.*buffer"),
    "clamped": (lambda: around(awkward.Codebook("clamped")), r"parameter 1\.codes"),
    "max_norm": (lambda: around(awkward.Renormed(WIDTH, WIDTH, max_norm=1)), r"parameter 1\.we"),
    "attribute": (lambda: around(awkward.Counting(0.1)), r"attribute 1\.calls; make that a buffer"),
    "traced attribute": (lambda: awkward.Whole(around(awkward.Counting(0.1))), r"1\.calls"),
    "gradient hook": (hooked, r"0\.weight has a hook"),
    "zero at first": (zero_at_first, r"body\.weight another gradient"),
    "growing buffer": (lambda: around(awkward.Growing()), r"shape or dtype of the buffer 1\.cache"),
    "sparse buffer": (sparse_buffer, r"1\.edges is sparse"),
    "stray parameter": (stray, "not among the model's own"),
    "traced draw": (lambda: awkward.Whole(awkward.Flipping(WIDTH, CLASSES)), "Python's or"),
    "shared buffer": (shared_counter, r"buffer 1\.heat another value"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_exact_is_refused_before_training(tmp_path, name):
    make, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        trained(tmp_path, make, workers=[worker(2, cuts=[2] if name == "shared buffer" else [1])])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (awkward.masked_mean, r"depends on how a minibatch is cut.*\(sum, count\)"),
        (lambda out, y: 2 * LOSSES["module"](out, y), r"is cut.*\(sum, count\)"),
        (lambda out, y: LOSSES["module"](out, y).add_(out.mean()), r"is cut.*\(sum, count\)"),
        (lambda out, y: out.square().sum(), r"is cut.*\(sum, count\)"),
        (lambda out, y: ((out @ out.T).logsumexp(1).sum(), len(y)), "compares samples"),
        (lambda out, y: STRAY * out.mean(), "model.loss reads a parameter"),
        (lambda out, y: (out.sum(), -1), "the count -1"),
        (lambda out, y: (out.sum(), out.sigmoid().sum()), "needs no gradient"),
        (lambda out, y: out, "scalar tensor"),
    ],
)
def test_a_loss_that_does_not_add_up_is_refused_before_training(tmp_path, loss, message):
    with pytest.raises(InputError, match=message):
        trained(tmp_path, tagger, loss, SENTENCES)
    assert not (tmp_path / "run").exists()


def test_a_mean_that_depends_on_the_cut_only_later_is_stopped_there(tmp_path):
    y = SENTENCES.clip(min=0)
    y[21, 2:] = -100
    with pytest.raises(InputError, match="depends on how a minibatch is cut"):
        trained(tmp_path, tagger, awkward.masked_mean, y)


def test_any_mean_will_do_where_nothing_is_cut(tmp_path):
    run = trained(tmp_path, tagger, awkward.masked_mean, SENTENCES, pipeline={"microbatches": 1})
    assert_equal(run, tagger, awkward.masked_mean, SENTENCES)


@pytest.mark.parametrize(
    ("layer", "workers", "message"),
    [
        (lambda: nn.BatchNorm1d(WIDTH), [worker(2)], r"3 of worker 0 .* 1 sample.*BatchNorm1d"),
        (lambda: awkward.Annealed("anew"), [worker(count=2, batch_size=4)], r"0 samples.*1\.heat"),
    ],
)
def test_a_round_too_short_for_the_model_is_refused_before_training(
    tmp_path, layer, workers, message
):
    with pytest.raises(InputError, match=message):
        trained(tmp_path, lambda: around(layer()), y=LABELS[:17], workers=workers)
    assert not (tmp_path / "run").exists()


def test_one_key_turns_the_comparison_off(tmp_path):
    run = trained(tmp_path, zero_at_first, model={"check": False})
    assert run.summary["stopped"] == "completed"


@pytest.mark.parametrize(
    "prefix", ["_orig_mod.", "module.", "_orig_mod.module.", "module._orig_mod."]
)
def test_weights_saved_from_a_compiled_or_distributed_model_load(tmp_path, prefix):
    def start():
        torch.manual_seed(5)
        return around()

    named = {prefix + name: value for name, value in start().state_dict().items()}
    safetensors.torch.save_file(named, tmp_path / "wrapped.safetensors")
    assert_equal(trained(tmp_path, around, model={"init": "wrapped.safetensors"}), start)


@pytest.mark.parametrize(("cut", "inplace"), [(1, False), (1, True), (4, False)])
def test_pooling_before_a_relu_changes_nothing_even_where_values_tie(tmp_path, cut, inplace):
    def make():
        image = nn.Linear(WIDTH, 50), nn.Unflatten(1, (2, 5, 5)), nn.Hardtanh(-0.3, 0.3)
        pooled = nn.ReLU(inplace), nn.MaxPool2d(3, stride=2, padding=1)
        return nn.Sequential(*image, *pooled, nn.Flatten(), nn.Linear(18, CLASSES))

    assert_equal(trained(tmp_path, make, workers=[worker(2, cuts=[cut])]), make)
