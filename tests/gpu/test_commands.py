"""Whole commands on GPUs, real or standing in."""

import json

import numpy as np
import pytest

from hetps._formats import cluster_file, trace

import gpus
import reference
from support import ROOT, START, X, Y, assert_close, hetps, launched, on_startup, python, write_job

pytestmark = pytest.mark.launches

SIZES = ["-b", "1K", "-e", "1M", "-f", "1024", "-n", "1", "--device", "cuda"]
SHARING = gpus.ENVIRONMENT | {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}


def train(folder, workers, env=None, **tables):
    return launched(folder, workers, env=gpus.ENVIRONMENT | (env or {}), **tables)


@gpus.needs_cupy
@pytest.mark.parametrize(("server", "env"), [("cuda", {}), ("cpu", {"HETPS_CUDA_IPC": "0"})])
def test_workers_of_gpus_and_cpus_equal_the_serial_loop(tmp_path, server, env):
    workers = [{"devices": ["cuda", "CUDA:0"], "batch_size": 5}, {"devices": ["cpu", "cuda"]}]
    sync = {"D": 1, "deterministic": True, "device": server}
    result, run = train(tmp_path, workers, env, ranks=5, sync=sync, optimizer={"momentum": 0.5})
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("through pinned host memory") == 1
    sees = reference.least_seen(2, 2, 1, workers=2)
    assert_close(run.weights, reference.stale_sgd(START, X, Y, [5, 4], 12, sees, 0.05, 0.5))
    assert run.failures() == {}


@gpus.needs_cupy
def test_bsp_with_adam_gives_the_numbers_of_cpus(tmp_path):
    runs = []
    for first, second in (("cpu", "cpu"), ("cuda", "cuda")):
        (folder := tmp_path / first).mkdir()
        workers = [{"devices": [first, second]}, {"devices": [first]}]
        result, run = train(
            folder, workers, ranks=3, sync={"mode": "bsp"}, optimizer={"name": "adamw"}
        )
        assert result.returncode == 0, result.stderr
        runs.append(run)
    assert_close(runs[1].weights, runs[0].weights)
    for key in ("loss", "test_loss"):
        cpu, gpu = ([float(row[key] or 0) for row in run.metrics] for run in runs)
        assert gpu == pytest.approx(cpu)


NOTING_BUCKETS = """
import atexit, os, pathlib
from hetps._comm.group import ProcessGroup
from hetps._train.executor import StageExecutor
from hetps._train.plan import ownership
ownership.BUCKET_BYTES, events = 150, []
def noting(owner, name):
    plain = getattr(owner, name)
    setattr(owner, name, lambda *given: (plain(*given), events.append(name))[0])
noting(ProcessGroup, "start_reducing"), noting(StageExecutor, "_backward")
atexit.register(lambda: events and pathlib.Path(__file__ + ".events").write_text(" ".join(events)))
"""


@gpus.needs_cupy
def test_the_kernel_sums_buckets_while_the_backward_pass_goes_on(tmp_path, monkeypatch):
    script = NOTING_BUCKETS.replace("__file__", repr(str(tmp_path / "noted")))
    env = on_startup(tmp_path, script) | {"HETPS_NCCL": "0", "HETPS_CUDA_KERNEL": "1"}
    workers = [{"devices": ["cuda"], "count": 3}]
    result, run = train(tmp_path, workers, env, ranks=3, sync={"mode": "bsp"})
    assert result.returncode == 0, result.stderr
    assert "in place of the kernel" not in result.stderr
    events = (tmp_path / "noted.events").read_text().split()
    assert events[:3] == ["start_reducing", "start_reducing", "_backward"]
    expected = reference.delayed_descent(START, X, Y, [12], 12, lambda *_: 1, 0.05)
    assert_close(run.weights, expected)
    monkeypatch.setattr("hetps._train.plan.ownership.BUCKET_BYTES", 150)
    assert run.failures() == {}
    spans = [event for _, event in trace.read(run.folder) if event.name == "backward"]
    assert len(spans) == 3 * 12


@gpus.needs_cupy
@pytest.mark.parametrize("model", [{"name": "resnet", "depth": 8}, {"name": "vgg", "depth": 11}])
def test_convolutional_nets_on_gpus_replay_on_the_cpu(tmp_path, model):
    np.savez(tmp_path / "images.npz", x=np.resize(X, (43, 1, 4, 4)), y=Y)
    result, run = train(
        tmp_path,
        [{"devices": ["cuda", "cuda"]}],
        ranks=2,
        model=model | {"width": 2, "sizes": None, "init": None},
        data={"train": "images.npz", "test": "images.npz"},
        train={"steps": 3, "batch_size": 12},
        optimizer={"clip_norm": 1},
        pipeline={"schedule": "zero-bubble"},
    )
    assert result.returncode == 0, result.stderr
    assert run.failures() == {}


@gpus.needs_hardware
def test_pytorch_stages_on_gpus_replay_on_the_cpu(tmp_path):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    models = ROOT / "tests/models.py"
    model = {"name": None, "sizes": None, "init": None, "torch": f"{models}:Tangled"}
    workers = [{"devices": ["cuda", "cuda"]}, {"devices": ["cpu", "cuda"]}]
    result, run = train(tmp_path, workers, model=model, train={"batch_size": 8, "steps": 2})
    assert result.returncode == 0, result.stderr
    assert run.failures() == {}


@gpus.needs_standin
def test_no_step_waits_for_the_gpu(tmp_path):
    script = """
import os, pathlib, sys, cupy
from hetps._cli import main
assert not main(sys.argv[1:])
# A file for each rank, because the lines that ranks print run into each other.
pathlib.Path(f"{sys.argv[-1]}.{os.getpid()}.waits").write_text(str(cupy.cuda._blocking_waits))
"""
    settings = {"train": {"steps": 400, "eval_every": 400}, "sync": {"device": "cuda"}}
    job = write_job(tmp_path, [{"devices": ["cuda"]}], **settings)
    words = ["-c", script, "train", job, "--out", tmp_path / "run"]
    result = python(*words, ranks=2, env=gpus.ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    waits = [int(file.read_text()) for file in tmp_path.glob("run.*.waits")]
    assert len(waits) == 2
    assert max(waits) < 40  # For setting up, evaluating and saving.


@pytest.mark.slow
@gpus.needs_standin
@pytest.mark.parametrize(
    ("device", "env", "status", "message"),
    [
        ("cuda", {"STANDIN_DRIVER": "0"}, 2, "no NVIDIA driver"),
        ("cuda", {"STANDIN_DRIVER": "12040"}, 2, "CuPy is for CUDA 13, but the driver has CUDA 12"),
        ("cuda", {"CUDA_VISIBLE_DEVICES": ""}, 2, "CUDA_VISIBLE_DEVICES is ''"),
        ("cuda:1", {"CUDA_VISIBLE_DEVICES": "5"}, 2, "no cuda:1, only 1 GPU"),
        ("elsewhere/cuda", {}, 2, "belongs on elsewhere"),
        ("cuda", {"STANDIN_LARGEST_ARRAY": "200"}, 1, "cuda:0 is out of memory"),
    ],
)
def test_a_gpu_that_cannot_be_had_is_one_clear_error(tmp_path, device, env, status, message):
    result, run = train(tmp_path, [{"devices": ["cpu", device], "cuts": [2]}], env)
    assert (result.returncode, result.stderr.count(message)) == (status, 1)
    assert "Traceback" not in result.stderr
    assert status == 1 or not run.folder.exists()


def test_without_cupy_the_error_says_what_to_install(tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcuda.so.1 is missing')")
    result, _ = train(tmp_path, [{"devices": ["cuda"]}], gpus.in_front(tmp_path))
    assert result.returncode == 2
    assert "libcuda.so.1 is missing); install hetps[cuda1" in result.stderr


@pytest.mark.slow
@gpus.needs_standin
@pytest.mark.parametrize(("visible", "expected"), [("4,6", "010"), ("3", "000")])
def test_a_plain_cuda_takes_the_visible_gpus_in_turn(visible, expected):
    result = hetps("doctor", ranks=3, env=gpus.ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": visible})
    assert result.returncode == 0, result.stdout
    for rank, index in enumerate(expected):
        assert f"rank {rank} has cuda:{index}" in result.stdout
    assert "through CUDA IPC between ranks 0-1, 0-2, 1-2" in result.stdout
    assert "kernel is not used, since ranks share a GPU" in result.stdout
    assert "share a GPU, which NCCL 2.30.3 refuses" in result.stdout


@gpus.needs_standin
def test_under_per_task_binding_every_rank_has_its_own_cuda_0():
    script = """
import os, sys
from hetps._cli import main
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"]
sys.exit(main(["doctor"]))
"""
    result = python("-c", script, ranks=2, env=gpus.ENVIRONMENT | {"STANDIN_NO_PEER_ACCESS": "1"})
    assert result.stdout.count("has cuda:0") == 2
    assert "pinned host memory" in result.stdout
    assert "by nccl works" in result.stdout


@pytest.mark.slow
@gpus.needs_standin
@pytest.mark.parametrize("name", ["all_reduce", "all_to_all", "gather"])
def test_the_benchmark_times_hetps_beside_nccl(tmp_path, name):
    ours = "ring" if name == "all_reduce" else "hetps"
    flags = ["--impl", f"{ours},nccl", "--json", tmp_path / "results.json"]
    result = hetps("bench", name, *SIZES, *flags, ranks=2, env=SHARING)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Out of bounds values : 0 OK") == 2
    assert f"{ours}/nccl" in result.stdout
    assert "(by the kernel)" in result.stdout
    assert json.loads((tmp_path / "results.json").read_text())["devices"][1].startswith("cuda:1")


@gpus.needs_standin
def test_a_time_on_a_shared_gpu_is_never_given_as_a_share_of_nccls():
    flags, env = ["--impl", "ring,nccl", "-e", "1K", "-z", "1"], {"CUDA_VISIBLE_DEVICES": "0"}
    result = hetps("bench", "all_reduce", *SIZES, *flags, ranks=2, env=SHARING | env)
    assert result.stdout.count("Out of bounds values : 0 OK") == 2
    assert "ring/nccl" not in result.stdout
    assert "Ranks share a GPU" in result.stdout


@pytest.mark.slow
@gpus.needs_cupy
def test_links_and_tuning_take_gpus(tmp_path):
    result = hetps("bench", "links", "--device", "cuda", env=SHARING)
    assert "Verdict: UNSURE" in result.stdout, result.stderr
    env = SHARING | {"HETPS_TUNING": str(tmp_path / "tuning.json")}
    result = hetps("bench", "--tune", "broadcast", *SIZES, env=env)
    assert result.returncode == 0, result.stderr
    assert "; GPUs" in (tmp_path / "tuning.json").read_text()


@pytest.mark.slow
@gpus.needs_standin
@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        ("nccl", {"STANDIN_NO_NCCL": "1"}, "pip install nvidia-nccl"),
        ("nccl,ring --min-busbw 0.001", {"CUDA_VISIBLE_DEVICES": "0"}, "ranks 0 and 1 share a GPU"),
        ("mpi", {}, "does not say that it takes GPU buffers"),
    ],
)
def test_a_peer_that_must_run_but_cannot_is_refused_with_the_fix(flags, env, message):
    words = ["bench", "all_reduce", *SIZES, "--impl", *flags.split()]
    result = hetps(*words, env=gpus.ENVIRONMENT | env)
    assert (result.returncode, result.stderr.count(message)) == (2, 1)


@pytest.mark.slow
@gpus.needs_standin
def test_with_an_old_nccl_on_one_gpu_the_others_are_timed_and_its_absence_is_explained(tmp_path):
    flags = ["--impl", "nccl,ring,mpi", "--json", tmp_path / "results.json"]
    env = SHARING | {"CUDA_VISIBLE_DEVICES": "0", "STANDIN_NCCL": "22809"}
    result = hetps("bench", "all_reduce", *SIZES, *flags, env=env)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Out of bounds values : 0 OK") == 1
    reason = "ranks 0 and 1 share a GPU, which NCCL 2.28.9 refuses; give each its own, or install"
    assert f"# Left out: nccl, since {reason} NCCL 2.30.3" in result.stdout
    saved = json.loads((tmp_path / "results.json").read_text())
    assert (list(saved["implementations"]), list(saved["missing"])) == (["ring"], ["nccl", "mpi"])


@pytest.mark.slow
@gpus.needs_standin
def test_a_profile_tells_gpus_apart_and_a_planned_stage_finds_its_kind(tmp_path):
    job = write_job(tmp_path, [{"devices": ["cuda:0", "cuda:7"]}], sync={"mode": "bsp"})
    result = hetps("profile", job, "--batch-sizes=2", cwd=tmp_path, env=gpus.ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    kinds = cluster_file.load(tmp_path / "cluster.toml").kind
    assert [(kind.name, kind.memory) for kind in kinds] == [
        ("stand-in", 2**30),
        ("stand-in-mark-2", 2**30),
    ]
    workers = [{"devices": ["cuda"] * 3, "kinds": ["new"] * 3}]
    result, _ = train(tmp_path, workers, plan={"hardware": {"new": "mark 2"}})
    assert "with 3 x mark 2" in result.stderr
    assert "2 x stand-in mark 2" in result.stderr


@gpus.needs_cupy
def test_swapping_to_pinned_memory_in_16_bits_gives_the_numbers_of_keeping(tmp_path):
    runs = []
    for swap in (False, True):
        (folder := tmp_path / str(swap)).mkdir()
        keys = {"model": {"dtype": "float16"}, "memory": {"swap": swap}, "sync": {"mode": "bsp"}}
        result, run = train(folder, [{"devices": ["cuda", "cuda"]}], ranks=2, **keys)
        assert result.returncode == 0, result.stderr
        runs.append(run)
    assert_close(runs[1].weights, runs[0].weights)
    assert np.abs(runs[0].weights["0.weight"] - START["0.weight"]).max() > 0.01
