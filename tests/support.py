"""A tiny task, and ways to run it."""

import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
import safetensors.numpy
import tomlkit

from hetps._audit import history
from hetps._audit.folder import audit
from hetps._core.units import Flops, Rate, Seconds
from hetps._formats import toml
from hetps._formats.cluster import Cluster, DeviceKind, Host, LinkSpeed
from hetps._launch.launcher import python_on_ranks
from hetps._train import job_file
from hetps._train.folder import RunFolder
from hetps._train.simulate import prepare_simulation, simulate

ROOT = Path(__file__).parent.parent
FORMATS = ROOT / "tests/formats"
CHUNKED = ("interleaved", "zero-bubble-v")  # The schedules that give a stage two chunks.
SIZES = [5, 7, 6, 3]

_random = np.random.default_rng(0)
X = _random.normal(size=(43, SIZES[0]))
Y = X[:, :3].argmax(axis=1)
START = {
    name: _random.normal(size=shape) / 2
    for layer, (inputs, outputs) in enumerate(pairwise(SIZES))
    for name, shape in [(f"{2 * layer}.weight", (outputs, inputs)), (f"{2 * layer}.bias", outputs)]
}


def worker(stages=1, **keys):
    return {"devices": ["cpu"] * stages, **keys}


def write_job(folder, workers=None, **tables):
    """The tiny task in float64 and file order, with `tables` merged in. None removes a key."""
    np.savez(folder / "data.npz", x=X, y=Y)
    safetensors.numpy.save_file(START, folder / "start.safetensors")
    job = {
        "model": {"name": "mlp", "sizes": SIZES, "dtype": "float64", "init": "start.safetensors"},
        "data": {"train": "data.npz", "test": "data.npz", "shuffle": False},
        "train": {"steps": 12, "batch_size": 4},
    }
    for name, keys in tables.items():
        job[name] = {k: v for k, v in (job.get(name, {}) | keys).items() if v is not None}
    path = folder / "job.toml"
    path.write_text(tomlkit.dumps(job | {"worker": workers or [worker(2, count=2)]}))
    return path


class Run:
    def __init__(self, folder):
        self.folder = folder

    @property
    def weights(self):
        return safetensors.numpy.load_file(self.folder / "weights.safetensors")

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def metrics(self):
        return list(csv.DictReader((self.folder / "metrics.csv").read_text().splitlines()))

    @property
    def attempts(self):
        return history.load(self.folder)

    @property
    def history(self):
        (only,) = self.attempts
        return only

    def contents(self):
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in files}

    def failures(self, replay=True):
        findings = audit(self.folder, self.attempts, replay)
        return {finding.topic: finding.problems for finding in findings if not finding.passed}

    def sees(self):
        seen = {
            (v["worker"], v["minibatch"], v["parameter"]): v["sees"]
            for attempt in self.attempts
            for v in attempt.versions()
        }
        return lambda *key: seen[key]


def noisy_cluster(noise):
    """Messages take about as long as passes, so that the noise really reorders them."""
    kind = DeviceKind("cpu", "cpu", Flops(2e6), memory_bandwidth=Rate(1e8))
    host = Host("host", devices=("cpu",) * 32, inside=LinkSpeed(Rate(1e7), Seconds(1e-4)))
    return Cluster(noise=noise, kind=(kind,), host=(host,))


WIRE = {"bandwidth": "1 GB/s", "latency": "10 us"}
KINDS = [
    {"name": "fast", "device": "cpu", "flops": "40 MFLOP/s", "memory_bandwidth": "1 GB/s"},
    {"name": "slow", "device": "cpu", "flops": "10 MFLOP/s", "memory_bandwidth": "1 GB/s"},
]


def write_cluster(folder, **tables):
    """Two fast devices on one host, and two slow ones on another. None removes a key."""
    hosts = [
        {"name": name, "devices": [kind] * 2, "inside": WIRE, "network": WIRE}
        for name, kind in (("a", "fast"), ("b", "slow"))
    ]
    (path := folder / "cluster.toml").write_text(
        toml.dumps({"kind": KINDS, "host": hosts} | tables)
    )
    return path


def simulated(folder, workers=None, order=0, disorder=1.5, resume=False, **tables):
    job = job_file.load(write_job(folder, workers, **tables))
    with RunFolder(folder / "run", resume) as held:
        simulated_run = prepare_simulation(job, noisy_cluster(disorder), resumed=held.inspect())
        simulate(simulated_run, held, seed=order)
    return Run(folder / "run")


def crash(run, kept):
    """Leaves a run as a kill would have, some time after the first `kept` of its checkpoints."""
    saved = sorted(run.folder.glob("checkpoints/step-*"), key=lambda path: int(path.name[5:]))
    for path in saved[kept:]:
        shutil.rmtree(path)
    for name in ("summary.json", "weights.safetensors"):
        (run.folder / name).unlink()
    with (run.folder / "record.jsonl").open("ab") as record:
        record.write(b'{"type":"us')


@contextmanager
def scratch():
    """For property tests, whose examples must not share a folder."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def assert_close(weights, expected):
    assert weights.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(weights[name], value, rtol=0, atol=1e-9, err_msg=name)


def python(*arguments, ranks=None, cwd=None, env=None):
    """Runs Python, under mpiexec if `ranks` is given."""
    words = [str(argument) for argument in arguments]
    command, environment = (
        python_on_ranks(ranks, words) if ranks else ([sys.executable, *words], dict(os.environ))
    )
    environment |= {"MPIEXEC_TIMEOUT": "150", **(env or {})}
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=180
    )


def hetps(*words, **options):
    return python("-m", "hetps", *words, **options)


def on_startup(folder, source):
    """The environment in which every Python process first runs `source`."""
    (script := folder / "startup.py").write_text(source)
    return {"TEST_STARTUP_SCRIPT": str(script)}


def succeeds(*arguments, ranks):
    """Runs a program in which every rank prints "right"."""
    result = python(*arguments, ranks=ranks)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("right") == ranks


def launched(folder, workers=None, ranks=None, env=None, **tables):
    """As `simulated`, but on real ranks. Returns the finished process too."""
    job = write_job(folder, workers, **tables)
    return hetps("train", job, "--out", folder / "run", ranks=ranks, env=env), Run(folder / "run")
