"""Hugging Face models as they come, against a plain PyTorch loop."""

import json

import pytest
import torch

from hetps._comm.transport.channel import Channel
from hetps._core.errors import InputError
from hetps._formats import references
from hetps._formats.tensorfile import TensorFile
from hetps._model.interface import Model

import hugging_face
import reference
from hugging_face import MODELS, SAMPLES, texts
from support import assert_close, crash, simulated, worker

RECIPE = hugging_face.__file__
ADAMW = {"torch": f"{RECIPE}:optimizer", "scheduler": f"{RECIPE}:scheduler"}
NO_FILES = {"train": None, "test": None}


def collate_of(name):
    return getattr(hugging_face, MODELS[name][0].replace("-", "_"))


def trained(folder, name, workers=None, **tables):
    if not (folder / "hub").exists():
        hugging_face.save(name, folder / "hub")
    model = {"name": None, "sizes": None, "init": None, "pretrained": "hub"}
    model |= {"task": MODELS[name][0]} | tables.pop("model", {})
    own = {"dataset": f"{RECIPE}:data", "collate": f"{RECIPE}:{collate_of(name).__name__}"}
    data = NO_FILES | tables.pop("data", own)
    defaults = {
        "train": {"steps": 10},
        "optimizer": ADAMW,
        "pipeline": {"schedule": "1f1b", "microbatches": 2},
    }
    return simulated(folder, workers, model=model, data=data, **defaults | tables)


def plain_loop(module, batch_of, steps=10, samples=SAMPLES, size=8):
    """Trains `module` on whole rounds, and returns their losses."""
    optimizer = hugging_face.optimizer([*module.train().named_parameters()])
    scheduler, rounds = hugging_face.scheduler(optimizer), reference.rounds(samples, [size])
    curve = []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := module(**batch_of(next(rounds)[0])).loss).backward()
        optimizer.step()
        scheduler.step()
        curve.append(loss.item())
    return curve


def sentences_for(name):
    return lambda rows: collate_of(name)([hugging_face.sentences()[row] for row in rows])


def state(module):
    return {name: value.numpy() for name, value in module.state_dict().items()}


def curve_of(run):
    return [float(row["loss"]) for row in run.metrics]


@pytest.fixture
def all_in_float64(monkeypatch):
    """transformers takes losses and norms in float32, whose rounding would hide errors of 1e-8."""
    narrowed, moved = torch.Tensor.float, torch.Tensor.to

    def to(tensor, *arguments, **options):
        stays = tensor.dtype == torch.float64 and arguments == (torch.float32,)
        return tensor if stays else moved(tensor, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(
        torch.Tensor,
        "float",
        lambda t: t if t.itemsize == 8 and t.is_floating_point() else narrowed(t),
    )


@pytest.mark.usefixtures("all_in_float64")
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "masked", "t5", "vit"])
def test_ten_steps_equal_a_plain_loop_and_load_with_from_pretrained(tmp_path, name):
    run = trained(tmp_path, name)
    module = hugging_face.load(name, tmp_path / "hub").double()
    assert curve_of(run) == pytest.approx(plain_loop(module, sentences_for(name)))
    saved = hugging_face.load(name, run.folder / "model")
    assert_close(state(saved), state(module))
    assert getattr(saved.config, "use_cache", True)
    test_loss = module.eval()(**sentences_for(name)(range(7))).loss.item()
    assert run.summary["test_loss"] == pytest.approx(test_loss)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5", "vit", "layer-drop"])
def test_a_stale_run_passes_its_audit_and_replay(tmp_path, name):
    run = trained(tmp_path, name, pipeline={"Nm": 2}, sync={"mode": "wsp", "D": 1})
    assert run.failures() == {}


@pytest.mark.usefixtures("all_in_float64")
def test_a_model_that_is_kept_in_files_trains_alike(tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "is_large", True)
    monkeypatch.setattr("hetps._core.devices.offload._SHORTEST_FILE", 1)
    run = trained(tmp_path, "llama", train={"steps": 3})
    module = hugging_face.load("llama", tmp_path / "hub").double()
    plain_loop(module, sentences_for("llama"), 3)
    assert_close(state(hugging_face.load("llama", run.folder / "model")), state(module))
    test_loss = module.eval()(**sentences_for("llama")(range(7))).loss.item()
    assert run.summary["test_loss"] == pytest.approx(test_loss)


def test_a_tied_embedding_crosses_the_cut_once_a_minibatch_each_way(tmp_path, monkeypatch):
    shapes, send = [], Channel.send

    def noting(channel, header, *arrays):
        shapes.extend(each.shape for each in arrays)
        return send(channel, header, *arrays)

    monkeypatch.setattr(Channel, "send", noting)
    pipeline = {"schedule": "1f1b", "microbatches": 4}
    trained(tmp_path, "gpt2", [worker(2)], train={"steps": 3}, pipeline=pipeline)
    assert shapes.count((hugging_face.VOCABULARY, 8)) == 2 * 3


@pytest.mark.slow
def test_a_mixture_of_experts_is_cut_between_its_layers(tmp_path):
    run = trained(tmp_path, "experts", model={"dtype": "float32"})  # Its kernels have no float64.
    module = hugging_face.load("experts", tmp_path / "hub")
    assert curve_of(run) == pytest.approx(plain_loop(module, sentences_for("experts")), rel=1e-5)
    saved = hugging_face.load("experts", run.folder / "model")
    torch.testing.assert_close(saved.state_dict(), module.state_dict())


def test_every_stage_drops_the_same_layers(tmp_path):
    hugging_face.save("layer-drop", tmp_path / "hub")
    keys = {"pipeline": {"microbatches": 1, "schedule": "gpipe"}, "train": {"steps": 8}}
    (whole := tmp_path / "whole").mkdir()
    one = trained(whole, "layer-drop", [worker()], **keys)
    assert_close(trained(tmp_path, "layer-drop", [worker(4)], **keys).weights, one.weights)
    hugging_face.save("layer-drop", tmp_path / "none/hub", layerdrop=0.0)
    assert curve_of(trained(tmp_path / "none", "layer-drop", [worker()], **keys)) != curve_of(one)


@pytest.mark.usefixtures("all_in_float64")
def test_lora_moves_and_saves_only_its_adapters(tmp_path):
    peft = pytest.importorskip("peft")
    keys = {"model": {"lora": {"r": 2}}, "checkpoint": {"every_steps": 5}}
    run = trained(tmp_path, "llama", **keys)
    files = [*run.folder.rglob("*.safetensors")]
    assert len(files) > 3
    names = {name for path in files for name in TensorFile(path)}
    assert all("lora" in name or "inv_freq" in name for name in names)
    assert run.failures() == {}

    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM")
    module = peft.get_peft_model(hugging_face.load("llama", tmp_path / "hub"), config).double()
    assert curve_of(run) == pytest.approx(plain_loop(module, sentences_for("llama")))
    base = hugging_face.load("llama", tmp_path / "hub").double()
    loaded = peft.PeftModel.from_pretrained(base, run.folder / "model")
    assert_close(state(loaded), state(module))


@pytest.mark.slow
@pytest.mark.usefixtures("all_in_float64")
@pytest.mark.parametrize("model", [{}, {"lora": {}}])
def test_a_pytorch_optimizer_resumes_with_other_cuts(tmp_path, model):
    pytest.importorskip("peft")
    keys = {"model": model, "checkpoint": {"every_steps": 4, "keep": 9}}
    run = trained(tmp_path, "llama", **keys)
    unbroken = run.weights
    crash(run, kept=1)
    resumed = trained(tmp_path, "llama", [worker(3, batch_size=8)], resume=True, **keys)
    assert resumed.summary["resumed_from"] == 4
    assert_close(resumed.weights, unbroken)


def test_autocast_computes_as_in_pytorch(tmp_path):
    keys = {"model": {"dtype": "float32", "autocast": "bfloat16"}, "train": {"steps": 3}}
    pipeline = {"schedule": "gpipe", "microbatches": 1}
    run = trained(tmp_path, "gpt2", [worker(2, batch_size=8)], pipeline=pipeline, **keys)
    module, exact = (hugging_face.load("gpt2", tmp_path / "hub") for _ in range(2))
    module.forward = torch.autocast("cpu", torch.bfloat16)(module.forward)
    ours, theirs = curve_of(run), plain_loop(module, sentences_for("gpt2"), 3)
    assert ours == pytest.approx(theirs, rel=1e-4)  # The gradients round in another order.
    assert ours[0] == pytest.approx(theirs[0], rel=1e-6)
    assert ours[0] != pytest.approx(plain_loop(exact, sentences_for("gpt2"), 1)[0], rel=1e-6)


def test_figures_reach_the_callback_and_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train = {"steps": 4, "eval_every": 2, "tensorboard": True}
    train |= {"metric": f"{RECIPE}:next_token_accuracy", "callback": f"{RECIPE}:callback"}
    (heard := references.load(train["callback"], "").__globals__["HEARD"]).clear()
    run = trained(tmp_path, "gpt2", train=train)
    assert [each["loss"] for each in heard] == pytest.approx(curve_of(run))
    assert ["test_next_token_accuracy" in each for each in heard] == [False, True] * 2
    board = events.EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [each.value for each in board.Scalars("loss")] == pytest.approx(curve_of(run))

    batch, saved = sentences_for("gpt2")(range(7)), hugging_face.load("gpt2", run.folder / "model")
    right, tokens = hugging_face.next_token_accuracy(saved(**batch), batch["labels"])
    assert run.summary["test_metrics"] == {"next_token_accuracy": int(right) / int(tokens)}


def write_lines(folder, rows):
    lines = (json.dumps(row, ensure_ascii=False) for row in rows)
    (folder / "rows.jsonl").write_text("\r\n".join(lines) + "\r\n\r\n", encoding="utf-8-sig")
    return {"text": "rows.jsonl"}


def assert_curve(run, name, batch_of, **keys):
    module = hugging_face.load(name, run.folder.parent / "hub").double()
    assert curve_of(run) == pytest.approx(plain_loop(module, batch_of, 3, **keys))


def test_plain_text_is_cut_into_sequences(tmp_path):
    (tmp_path / "corpus.txt").write_text("\n".join(texts()))
    data = {"text": "corpus.txt", "sequence_length": 12}
    run = trained(tmp_path, "gpt2", data=data, train={"steps": 3})
    windows = torch.cat(hugging_face.sentences()).split(12)
    assert_curve(
        run,
        "gpt2",
        lambda rows: hugging_face.causal_lm([windows[row] for row in rows]),
        samples=len(windows),
    )


def test_json_lines_name_their_classes_and_the_folder_has_the_tokenizer(tmp_path):
    names = ["bad", "fair", "good"]
    pairs = zip(texts(), hugging_face.sentences(), strict=True)
    data = write_lines(tmp_path, ({"text": t, "mood": names[s[0] % 3]} for t, s in pairs))
    run = trained(tmp_path, "bert", data=data | {"label_column": "mood"}, train={"steps": 3})
    assert_curve(run, "bert", sentences_for("bert"))
    classify = hugging_face.transformers.pipeline("text-classification", run.folder / "model")
    assert classify("a b é")[0]["label"] in names


def test_json_lines_of_texts_and_targets(tmp_path):
    rows = ({"text": text, "target": " ".join(text.split()[::-2])} for text in texts())
    run = trained(tmp_path, "t5", data=write_lines(tmp_path, rows), train={"steps": 3})
    assert_curve(run, "t5", sentences_for("t5"))


def test_masked_text_replays(tmp_path):
    data = write_lines(tmp_path, ({"text": text} for text in texts()))
    assert trained(tmp_path, "masked", data=data, train={"steps": 3}).failures() == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "collate"), [("bert", None), ("gpt2", f"{RECIPE}:causal_lm_of_texts")]
)
def test_a_table_of_the_datasets_library(tmp_path, name, collate):
    pytest.importorskip("datasets")
    data = {"dataset": f"{RECIPE}:table", "collate": collate}
    assert_curve(trained(tmp_path, name, data=data, train={"steps": 3}), name, sentences_for(name))


def change_config(folder, **keys):
    path = folder / "hub/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize(
    ("config", "tables", "message"),
    [
        ({"n_layer": 4}, {}, r"lacks transformer.h.3.attn.c_attn.bias"),
        ({"n_positions": 30}, {}, r"wpe.weight in .* has the shape \(24, 8\), .* \(30, 8\)"),
        ({}, {"data": {"text": "rows.jsonl"}}, "has no column 'text'; name it in data.text_column"),
        (
            {},
            {"data": {"text": "rows.jsonl", "text_column": "body", "sequence_length": 25}},
            "the model takes at most 24 tokens",
        ),
        ({}, {"optimizer": {"torch": f"{RECIPE}:with_a_closure"}}, "needs a closure"),
        ({}, {"optimizer": {"torch": f"{RECIPE}:by_position"}}, "Choose its groups by name"),
        ({}, {"optimizer": ADAMW | {"scheduler": f"{RECIPE}:on_plateau"}}, "without a metric"),
        ({}, {"optimizer": ADAMW | {"lr": 0.1}}, "optimizer.lr is for hetps's own"),
        ({}, {"model": {"task": "seq2seq-lm"}}, "a model.task that it has a head for"),
        ({}, {"workers": [worker(9)]}, "9 stages"),
    ],
)
def test_bad_input_is_refused_before_training(tmp_path, config, tables, message):
    hugging_face.save("gpt2", tmp_path / "hub")
    change_config(tmp_path, **config)
    write_lines(tmp_path, [{"body": "a b"}])
    with pytest.raises(InputError, match=message):
        trained(tmp_path, "gpt2", **tables)
    assert not (tmp_path / "run").exists()


def test_a_sample_that_is_too_long_for_the_model_is_refused(tmp_path):
    hugging_face.save("gpt2", tmp_path / "hub", n_positions=16)
    with pytest.raises(InputError, match="at most 16"):
        trained(tmp_path, "gpt2")
    assert not (tmp_path / "run").exists()


def test_remote_code_runs_only_if_the_job_trusts_it(tmp_path):
    hugging_face.save("gpt2", tmp_path / "hub")
    (tmp_path / "hub/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    change_config(tmp_path, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(InputError, match="trust_remote_code"):
        trained(tmp_path, "gpt2")
    assert not (tmp_path / "ran").exists()
