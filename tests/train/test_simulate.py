"""Simulated runs: their times, and runs without arithmetic."""

import json

import pytest

from hetps._cli import main
from hetps._formats import cluster_file
from hetps._pipeline.registry import SCHEDULES
from hetps._train import job_file
from hetps._train.folder import RunFolder
from hetps._train.simulate import prepare_simulation, simulate

from support import CHUNKED, ROOT, WIRE, Run, noisy_cluster, worker, write_cluster, write_job

SYNTHETIC = {"train": None, "test": None, "name": "synthetic", "shape": [5], "classes": 3}


def timed(folder, workers, cluster, timing_only=True, **tables):
    job = job_file.load(write_job(folder, workers, **tables))
    simulated_run = prepare_simulation(job, cluster, timing_only)
    simulate(simulated_run, RunFolder(out := folder / f"run{len([*folder.iterdir()])}"))
    return simulated_run, Run(out)


def instant(folder, hosts, **keys):
    """A cluster on which only the links between hosts take time, at 1 kB/s."""
    kind = {"name": "fast", "device": "cpu", "flops": "1 PFLOP/s", "overhead": "0 s"}
    host = {"name": "h", "count": hosts, "devices": ["fast"] * 3, "inside": WIRE}
    host["network"] = WIRE | {"bandwidth": "1 kB/s"}
    return cluster_file.load(write_cluster(folder, kind=[kind], host=[host | keys]))


def test_workers_share_the_link_into_their_server(tmp_path):
    def seconds(workers):
        tables = [worker(1, hosts=[f"h-{n + 2}"]) for n in range(workers)]
        model = {"sizes": [5, 2000, 3], "init": None}
        keys = {"sync": {"hosts": ["h-1"]}, "data": {"test": None}, "model": model}
        return timed(tmp_path, tables, instant(tmp_path, 5), **keys)[1].summary["seconds"]

    one_copy = 8 * 18_003 / 1e3
    # Twelve pulls and twelve pushes for each worker, and the final weights to rank 0.
    assert seconds(1) == pytest.approx(25 * one_copy, rel=0.01)
    assert seconds(4) == pytest.approx((4 * 24 + 1) * one_copy, rel=0.01)


def test_local_shards_keep_the_weights_off_the_network(tmp_path):
    def seconds(sharding):
        tables = [worker(2, hosts=["h-1", "h-2"], cuts=[4], count=3)]
        model = {"sizes": [5, 2000, 2, 3], "init": None}
        keys = {"sync": {"servers": 2, "sharding": sharding}, "data": {"test": None}}
        _, run = timed(tmp_path, tables, instant(tmp_path, 2), False, model=model, **keys)
        assert run.failures() == {}
        return run.summary["seconds"]

    assert seconds("local") < seconds("even") / 50


def test_ranks_share_their_hosts_cores(tmp_path):
    def seconds(cores):
        cluster = write_cluster(
            tmp_path, host=[{"name": "a", "devices": ["slow"] * 4, "inside": WIRE, "cores": cores}]
        )
        keys = {"sync": {"mode": "asp"}, "data": SYNTHETIC, "train": {"batch_size": 400}}
        return timed(tmp_path, [worker(1, count=4)], cluster_file.load(cluster), **keys)[1].summary[
            "seconds"
        ]

    assert seconds(1) / seconds(8) == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize("mode", ["wsp", "bsp", "groups"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_timing_only_keeps_the_time_of_real_arithmetic_and_the_plans_memory(
    tmp_path, schedule, mode
):
    keys = {"data": {"test": None}, "pipeline": {"schedule": schedule, "Nm": 3}}
    keys |= {
        "sync": {"mode": mode},
        "optimizer": {"name": "adam"},
        "memory": {"recompute": mode == "bsp"},
    }
    workers = [worker(2, slowdown=[1, 9]), worker(2 if schedule in CHUNKED else 3)]
    (_, real), (simulated_run, meta) = (
        timed(tmp_path, workers, noisy_cluster(0), timing_only, **keys)
        for timing_only in (False, True)
    )
    assert meta.summary["seconds"] == pytest.approx(real.summary["seconds"], rel=0.01)
    assert meta.failures(replay=False) == {}
    assert not (meta.folder / "weights.safetensors").exists()
    assert {row["loss"] for row in meta.metrics} == {""}
    for rank, role in enumerate(simulated_run.plan.layout.stages):
        versions, tapes, _ = simulated_run.plan.strategy.pipeline.peak(role.stage, role.stages)
        assert real.summary["versions_held"][rank] <= versions
        held = real.summary["activations_held"][rank]
        assert held <= tapes if schedule == "hetpipe" else held == tapes


@pytest.mark.reports
def test_a_simulation_repeats_byte_for_byte_and_its_seed_changes_it(tmp_path):
    job = write_job(tmp_path, data={"loaders": 2}, sync={"D": 2})
    cluster = write_cluster(tmp_path, noise=1.0)

    def files(name, seed):
        words = ["train", job, "--simulate", "--cluster", cluster, "--set", f"train.seed={seed}"]
        assert main([*map(str, words), "--out", str(tmp_path / name / "run")]) == 0
        return {path.name: path.read_bytes() for path in (tmp_path / name / "run").iterdir()}

    first = files("a", 0)
    assert len(first) == 8
    assert files("b", 0) == first
    assert files("c", 1)["trace.json"] != first["trace.json"]
    assert main(["audit", str(tmp_path / "a/run"), "--replay"]) == 0


@pytest.mark.parametrize("model", ["vgg19", "resnet152"])
def test_imagenet_sizes_take_no_memory_and_a_job_too_large_is_refused(tmp_path, capsys, model):
    folder = ROOT / "hetps/_study/hetpipe"
    words = ["train", f"{folder}/{model}.toml", "--timing-only", f"--cluster={folder}/testbed.toml"]
    words += ["--set=train.steps=8", "--set=pipeline.Nm=2", "--out", str(tmp_path / "run")]
    assert main([*words, "--set=train.batch_size=512"]) == 2
    assert "GiB short" in capsys.readouterr().err
    assert main(words) == 0
    assert json.loads((tmp_path / "run/summary.json").read_text())["samples"] == 4 * 8 * 32
    assert main(["audit", str(tmp_path / "run")]) == 0
    assert main(["audit", str(tmp_path / "run"), "--replay"]) == 2
