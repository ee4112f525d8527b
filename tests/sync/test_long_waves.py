"""A wave length of its own, DiLoCo and compression, against serial loops."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hetps._cli import main
from hetps._core.devices import HOST
from hetps._model.layout import Block, Parameter, shard_evenly
from hetps._sync.compression import Compressor

import reference
from support import ROOT, START, Run, X, Y, assert_close, crash, simulated, worker, write_job

TOP_K = f"{ROOT}/examples/top_k.py:TopK"
WORKERS = [worker(2, batch_size=3), worker(1, batch_size=5, slowdown=4)]


@pytest.mark.parametrize(("Nm", "wave", "D"), [(1, 5, 0), (2, 7, 1), (3, 2, 1)])
def test_a_wave_of_its_own_keeps_the_rule(tmp_path, Nm, wave, D):
    sync = {"wave": wave, "D": D, "deterministic": True}
    run = simulated(tmp_path, WORKERS, train={"steps": 23}, sync=sync, pipeline={"Nm": Nm})
    sees = reference.least_seen(Nm, wave, D, 2)
    assert_close(run.weights, reference.stale_sgd(START, X, Y, [3, 5], 23, sees, 0.05))
    assert run.failures() == {}


def serial_diloco(steps, wave, bound, lr=0.7, momentum=0.9):
    torch = pytest.importorskip("torch")
    server = {name: torch.tensor(values) for name, values in START.items()}
    outer = torch.optim.SGD(server.values(), lr, momentum, nesterov=bool(momentum))
    rounds, served, own = reference.rounds(len(Y), [3, 5]), [START], [[], []]
    velocities = [dict.fromkeys(START, 0.0) for _ in own]
    for first in range(0, steps, wave):
        batches, base = [next(rounds) for _ in range(min(wave, steps - first))], len(served) - 1
        base, sizes = max(0, base - bound), np.array([[*map(len, each)] for each in batches])
        for n, (waves, velocity) in enumerate(zip(own, velocities, strict=True)):
            waves.append(dict.fromkeys(START, 0.0))
            for rows in (each[n] for each in batches):
                local = {
                    k: v + sum(each[k] for each in waves[base:]) for k, v in served[base].items()
                }
                for name, gradient in reference.gradient(local, X[rows], Y[rows]).items():
                    velocity[name] = 0.5 * velocity[name] + gradient
                    waves[-1][name] = waves[-1][name] - 0.05 * velocity[name]
        shares = sizes.sum(axis=0) / sizes.sum()
        for name, tensor in server.items():
            tensor.grad = -torch.tensor(sum(shares[n] * own[n][-1][name] for n in range(2)))
        outer.step()
        served.append({name: tensor.numpy().copy() for name, tensor in server.items()})
    return served[-1]


@pytest.mark.parametrize(
    "keys",
    [{}, {"servers": 3, "outer_lr": 1, "outer_momentum": 0}, {"D": 2, "deterministic": True}],
    ids=str,
)
def test_diloco_equals_a_serial_loop_with_pytorchs_outer_optimizer(tmp_path, keys):
    tables = {"train": {"steps": 23}, "optimizer": {"momentum": 0.5}}
    run = simulated(tmp_path, WORKERS, sync={"mode": "diloco", "wave": 5} | keys, **tables)
    outer = [keys[key] for key in ("outer_lr", "outer_momentum") if key in keys]
    assert_close(run.weights, serial_diloco(23, 5, keys.get("D", 0), *outer))
    assert run.failures() == {}


@pytest.mark.parametrize("compress", ["none", "bfloat16", "int8", TOP_K], ids=lambda n: n[-8:])
@pytest.mark.parametrize("mode", ["diloco", "wsp", "asp", "bsp"])
def test_a_free_run_replays_across_a_resume_on_other_stages(tmp_path, mode, compress):
    sync = {"mode": mode, "wave": 3, "D": 1, "servers": 2, "compress": compress}
    tables = {"sync": sync, "pipeline": {"Nm": 2}, "checkpoint": {"every_steps": 6}}
    crash(simulated(tmp_path, WORKERS, train={"steps": 14}, **tables), kept=1)
    later = [worker(1, batch_size=3), worker(3, batch_size=5)]
    run = simulated(tmp_path, later, train={"steps": 14}, resume=True, **tables)
    assert (len(run.attempts), run.failures()) == (2, {})


@pytest.mark.parametrize("compress", ["int8", TOP_K], ids=["int8", "top-k"])
@pytest.mark.parametrize("mode", ["diloco", "wsp"])
def test_a_deterministic_run_resumes_with_its_residuals_and_momentum(tmp_path, mode, compress):
    sync = {"mode": mode, "wave": 3, "D": 1, "deterministic": True, "compress": compress}
    tables = {"sync": sync, "train": {"steps": 17}, "checkpoint": {"every_steps": 6}}
    whole = (run := simulated(tmp_path, WORKERS, **tables)).weights
    crash(run, kept=1)
    np.testing.assert_equal(simulated(tmp_path, WORKERS, resume=True, **tables).weights, whole)


def test_the_replay_notices_a_sender_that_forgets_its_residual(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("hetps._sync.codecs.Int8.error_feedback", False, raising=False)
        run = simulated(tmp_path, WORKERS, sync={"compress": "int8"})
    assert run.failures().keys() == {"replay"}


@pytest.mark.parametrize("timing", ["--simulate", "--timing-only"])
def test_the_summary_counts_the_bytes(tmp_path, timing):
    job = write_job(tmp_path, model={"sizes": [5, 200, 100, 3], "dtype": None, "init": None})
    counted = {}
    for compress in ("none", "bfloat16", "int8"):
        words = ["train", str(job), timing, f"--out={tmp_path / compress}"]
        assert main([*words, f"--set=sync.compress={compress}", "--set=sync.wave=4"]) == 0
        summary = Run(tmp_path / compress).summary
        counted[compress] = np.array([summary["bytes_pushed"], summary["bytes_pulled"]])
    size = 4 * (6 * 200 + 201 * 100 + 101 * 3)
    assert counted["none"].tolist() == [2 * 3 * size] * 2
    assert counted["bfloat16"] / counted["none"] == pytest.approx([0.5] * 2, abs=0.005)
    assert counted["int8"] / counted["none"] == pytest.approx([0.26] * 2, abs=0.005)


@settings(max_examples=30)
@given(
    arrays(np.float32, (6, 300), elements=st.floats(-1e3, 1e3, width=32, allow_subnormal=False)),
    st.sampled_from(["int8", "bfloat16"]),
    st.integers(1, 3),
)
def test_error_feedback_loses_no_more_than_one_rounding(updates, compress, servers):
    parts = (
        Parameter(name, shape, updates.dtype) for name, shape in [("a", (2, 145)), ("b", (10,))]
    )
    block = Block(0, tuple(parts))
    sender = Compressor(compress, block, shard_evenly([block], range(servers))[0], HOST)
    arrived = sum(sender.decode(sender.encode(each)).astype(float) for each in updates)
    most = np.abs(updates).max() / 245 + 1e-30
    np.testing.assert_allclose(arrived, updates.sum(axis=0, dtype=float), rtol=0, atol=most)


CODEC = """
import numpy as np
class Counting:
    error_feedback = False
    def __init__(self, name, shape): self.name, self.pushes = name, 0
    def encode(self, values):
        self.pushes += 1
        return [np.full(values.shape, self.pushes * (self.name == "2.weight"), np.uint8)]
    def decode(self, counts): return counts
    def state_dict(self): return {"pushes": self.pushes}
    def load_state_dict(self, state): self.pushes = state["pushes"]
class Short(Counting):
    def decode(self, counts): return counts[:1]
class Bare(Counting):
    def encode(self, values): return values
"""


def test_a_codec_sees_names_and_keeps_its_state_through_a_checkpoint(tmp_path):
    (tmp_path / "codec.py").write_text(CODEC)
    sync = {"wave": 3, "servers": 2, "compress": "codec:Counting"}
    tables = {"sync": sync, "checkpoint": {"every_steps": 6}}
    crash(simulated(tmp_path, WORKERS, **tables), kept=1)
    run = simulated(tmp_path, WORKERS, resume=True, **tables)
    assert_close(run.weights, START | {"2.weight": START["2.weight"] + 2 * (1 + 2 + 3 + 4)})


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"sync": {"compress": "int4"}}, "Did you mean 'int8'"),
        ({"sync": {"compress": "int8", "mode": "bsp"}}, "set sync.servers"),
        ({"sync": {"compress": "int8", "mode": "groups"}}, "remove it"),
        ({"sync": {"compress": "codec:Short"}}, "as large as 0.weight"),
        ({"sync": {"compress": "codec:Bare"}}, "a list or a tuple"),
        ({"sync": {"mode": "diloco", "policy": "codec:Bare"}}, "varies D"),
        ({"sync": {"mode": "diloco"}, "optimizer": {"custom": "codec:Bare"}}, "step of its own"),
        ({"sync": {"compress": "int8"}, "optimizer": {"custom": "codec:Bare"}}, "exact weights"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, capsys, tables, words):
    (tmp_path / "codec.py").write_text(CODEC)
    assert main(["train", str(write_job(tmp_path, **tables)), "--dry-run"]) == 2
    assert words in capsys.readouterr().err
