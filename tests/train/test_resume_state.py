"""A resume goes on with all that the run had, or says what has changed."""

import numpy as np
import pytest
from PIL import Image

from hetps._cli import main

from support import Run, X, Y, assert_close, crash, simulated, worker, write_job

SAVING = {"checkpoint": {"every_steps": 6}}
NAMES = np.array(["cat", "dog", "eel"])


def train(job, *words):
    return main(["train", str(job), "--simulate", f"--out={job.parent}/run", *words])


def changed(array):
    (array := array.copy())[-1] = array[0] + 1 if array.ndim > 1 else (array[-1] + 1) % 3
    return array


@pytest.mark.parametrize(
    ("file", "x", "y", "message"),
    [
        ("train", changed(X), NAMES[Y], "the training inputs in"),
        ("train", X, NAMES[changed(Y)], "the training targets in"),
        ("test", changed(X), NAMES[Y], "the test inputs in"),
        (
            "train test",
            X,
            np.array(["cat", "cow", "eel"])[Y],
            "class 1 was 'dog', and is now 'cow'",
        ),
    ],
)
def test_changed_data_is_named_unless_the_user_says_to_go_on(tmp_path, capsys, file, x, y, message):
    job = write_job(tmp_path, data={"train": "train.npz", "test": "test.npz"}, **SAVING)
    for split in ("train", "test"):
        np.savez(tmp_path / split, x=X, y=NAMES[Y])
    assert train(job) == 0
    crash(run := Run(tmp_path / "run"), kept=1)
    before = run.contents()
    for split in file.split():
        np.savez(tmp_path / split, x=x, y=y)
    assert train(job, "--resume") == 2
    assert message in capsys.readouterr().err
    assert run.contents() == before
    assert train(job, "--resume", "--set=checkpoint.allow_changed_data=true") == 0
    assert run.summary["resumed_from"] == 6


def test_the_same_samples_in_another_file_are_no_change(tmp_path):
    assert train(job := write_job(tmp_path, **SAVING)) == 0
    np.savez_compressed(tmp_path / "copy.npz", y=Y, x=np.asfortranarray(X))
    assert train(job, "--resume", "--set=train.steps=14", "--set=data.train=copy.npz") == 0


def test_a_changed_image_is_noticed(tmp_path, capsys):
    for number in range(4):
        (folder := tmp_path / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (1, 1), (number, 0, 0)).save(folder / f"{number}.png")
    data = {"train": "images", "test": None, "image_size": 1}
    job = write_job(tmp_path, data=data, model={"sizes": [3, 4, 2], "init": None}, **SAVING)
    assert train(job) == 0
    Image.new("RGB", (1, 1), (9, 9, 9)).save(folder / "3.png")
    assert train(job, "--resume", "--set=train.steps=14") == 2
    assert "the training inputs in" in capsys.readouterr().err


DATASET = """
import pathlib, numpy as np
class Noisy:
    def __init__(self):
        self.random = {random}
        self.labels = [*map(int, pathlib.Path(__file__).with_name("labels").read_text())]
    def __len__(self): return len(self.labels)
    def __getitem__(self, row): return self.random.normal(size=5), self.labels[row]
"""


@pytest.mark.parametrize("random", ["np.random", "np.random.default_rng()"])
def test_a_datasets_noise_is_no_change_but_its_labels_are(tmp_path, random):
    (tmp_path / "noisy.py").write_text(DATASET.format(random=random))
    (tmp_path / "labels").write_text("012" * 4)
    data = {"train": None, "test": None, "dataset": f"{tmp_path}/noisy.py:Noisy"}
    assert train(job := write_job(tmp_path, data=data, **SAVING)) == 0
    assert train(job, "--resume", "--set=train.steps=14") == 0
    (tmp_path / "labels").write_text("210" * 4)
    assert train(job, "--resume", "--set=train.steps=16") == 2


def test_the_starting_weights_are_not_needed_again(tmp_path):
    assert train(job := write_job(tmp_path, sync={"mode": "bsp"}, **SAVING)) == 0
    expected = (run := Run(tmp_path / "run")).weights
    crash(run, kept=1)
    (tmp_path / "start.safetensors").unlink()
    assert train(job, "--resume") == 0
    assert_close(run.weights, expected)


OUTER = """
import numpy as np
class Momentum:
    velocity, calls, pushes, decay = None, 0, np.zeros(2, int), np.float32(1)
    def __call__(self, update):
        self.calls += 1
        self.decay *= np.float32(0.99)
        self.pushes = self.pushes + np.eye(2, dtype=int)[update.worker]
        self.velocity = update.step + (0 if self.velocity is None else 0.5 * self.velocity)
        return self.velocity * self.decay / (1 + 0.01 * self.calls + 0.01 * self.pushes[0])
class Saved(Momentum):
    def state_dict(self): return {f"a/b {name}": value for name, value in vars(self).items()}
    def load_state_dict(self, state): vars(self).update({k[4:]: v for k, v in state.items()})
class Nested(Saved):
    def state_dict(self): return {"by worker": {0: 1.0}}
"""


def with_hook(folder, name, workers=None, servers=2, **options):
    (folder / "outer.py").write_text(OUTER)
    return simulated(
        folder,
        workers,
        optimizer={"custom": f"{folder}/outer.py:{name}"},
        sync={"D": 1, "deterministic": True, "servers": servers},
        pipeline={"Nm": 2},
        **SAVING | options,
    )


@pytest.mark.parametrize("layout", [{}, {"workers": [worker(3, count=2)], "servers": 1}])
def test_a_custom_optimizer_goes_on_with_its_state(tmp_path, capsys, layout):
    expected = (run := with_hook(tmp_path, "Saved")).weights
    crash(run, kept=1)
    with_hook(tmp_path, "Saved", resume=True, **layout)
    assert run.summary["resumed_from"] == 6
    assert all((run.weights[name] == values).all() for name, values in expected.items())
    assert run.failures() == {}
    assert not capsys.readouterr().err


def test_a_hook_that_cannot_give_its_state_is_named(tmp_path, capsys):
    with_hook(tmp_path, "Momentum")
    assert "optimizer.custom has no state_dict()" in capsys.readouterr().err


def test_state_that_would_not_come_back_the_same_is_refused_before_training(tmp_path, capsys):
    (tmp_path / "outer.py").write_text(OUTER)
    assert train(write_job(tmp_path, optimizer={"custom": f"{tmp_path}/outer.py:Nested"})) == 2
    assert "'by worker', a dict" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


POLICY = """
class Late:
    calls = 0
    def __call__(self, clocks):
        self.calls += 1
        return 2 * (self.calls > 4)
    def state_dict(self): return {"calls": self.calls}
    def load_state_dict(self, state): self.calls = state["calls"]
"""


def test_a_policy_goes_on_with_its_state(tmp_path):
    (tmp_path / "late.py").write_text(POLICY)
    sync = {"mode": "ssp", "D": 2, "policy": f"{tmp_path}/late.py:Late"}
    crash(run := simulated(tmp_path, sync=sync, **SAVING), kept=1)
    simulated(tmp_path, sync=sync, resume=True, **SAVING)
    assert [{use.bound for use in attempt.forward} for attempt in run.attempts] == [{0, 2}, {2}]
