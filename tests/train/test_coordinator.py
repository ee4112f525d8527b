"""A run's folder, its evaluations, and the ways in which it ends."""

import gc
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetps import HetpsError
from hetps._comm.transport import simulated as simulated_transport
from hetps._comm.transport.network import VirtualClock
from hetps._train import coordinator, job_file
from hetps._train.executor import StageExecutor
from hetps._train.folder import RunFolder
from hetps._train.simulate import prepare_simulation, simulate

from support import Run, X, Y, assert_close, scratch, simulated, worker

UNEQUAL = [worker(2), worker(3, slowdown=5)]
SYNCS = [
    {"D": 2},
    {"D": 1, "pull": "lazy", "servers": 2},
    {"D": 1, "deterministic": True},
    {"mode": "asp"},
    {"mode": "bsp"},
    {"mode": "bsp", "servers": 2},
]


def accuracy(weights):
    x = X
    for layer in (0, 2, 4):
        scores = x @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]
        x = np.maximum(scores, 0)
    return (scores.argmax(axis=1) == Y).mean()


def test_the_summary_and_metrics_describe_the_run(tmp_path):
    run = simulated(tmp_path, train={"steps": None, "epochs": 3})
    summary, rows = run.summary, run.metrics
    assert (summary["ranks"], summary["samples"]) == (5, 3 * len(X))
    assert summary["test_accuracy"] == accuracy(run.weights) == float(rows[-1]["test_accuracy"])
    assert summary["samples_per_second"] == summary["samples"] / summary["seconds"]
    assert [int(row["round"]) for row in rows if row["test_accuracy"]] == [6, 12, 18]
    assert int(rows[-1]["samples"]) == summary["samples"]
    assert 0 < float(rows[0]["seconds"]) < float(rows[-1]["seconds"]) <= summary["seconds"]


def test_without_test_data_nothing_is_evaluated(tmp_path):
    run = simulated(tmp_path, data={"test": None})
    assert "test_accuracy" not in run.summary
    assert [row["test_accuracy"] for row in run.metrics] == [""] * 12


def test_evaluations_are_left_out_of_the_seconds(monkeypatch):
    def seconds():
        with scratch() as folder:
            return simulated(folder, disorder=0).summary["seconds"]

    quick, judge = seconds(), coordinator.evaluate

    def slow(*arguments):
        clocks[-1].now += 100
        return judge(*arguments)

    clocks = []
    monkeypatch.setattr(
        simulated_transport, "VirtualClock", lambda: clocks.append(VirtualClock()) or clocks[-1]
    )
    monkeypatch.setattr(coordinator, "evaluate", slow)
    assert seconds() < 2 * quick


def test_the_saved_job_runs_again_from_anywhere(tmp_path):
    first = simulated(tmp_path, UNEQUAL, sync={"deterministic": True})
    moved = tmp_path / "elsewhere" / "job.toml"
    moved.parent.mkdir()
    moved.write_bytes((first.folder / "job.toml").read_bytes())
    simulate(prepare_simulation(job_file.load(moved)), RunFolder(tmp_path / "again"))
    assert_close(Run(tmp_path / "again").weights, first.weights)
    assert (tmp_path / "again" / "job.toml").read_bytes() == moved.read_bytes()


@pytest.mark.slow
@settings(max_examples=12)
@given(st.sampled_from(SYNCS), st.integers(1, 7), st.integers(0, 999))
def test_a_run_that_stops_at_its_target_has_reached_it(sync, eval_every, order):
    train = {"steps": 2000, "target_accuracy": 0.8, "eval_every": eval_every}
    with scratch() as folder:
        run = simulated(folder, UNEQUAL, order, train=train, sync=sync, optimizer={"lr": 0.2})
        assert run.summary["stopped"] == "target_accuracy"
        assert run.summary["test_accuracy"] == accuracy(run.weights) >= 0.8
        assert int(run.metrics[-1]["samples"]) == run.summary["samples"]
        assert run.failures() == {}


def test_a_deterministic_run_stops_at_the_same_round_every_time():
    def stop(order):
        train = {"steps": 2000, "target_accuracy": 0.8, "eval_every": 1}
        with scratch() as folder:
            run = simulated(folder, UNEQUAL, order, train=train, sync=SYNCS[2])
            return tuple(run.summary["minibatches"])

    assert len({stop(order) for order in range(5)}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("sync", SYNCS)
def test_max_seconds_ends_the_run_soon_and_cleanly(tmp_path, sync):
    train = {"steps": 10**9, "max_seconds": 1.0}
    run = simulated(tmp_path, UNEQUAL, disorder=0.3, train=train, sync=sync)
    assert run.summary["stopped"] == "max_seconds"
    assert 1.0 < run.summary["seconds"] < 1.5
    assert run.failures() == {}


@pytest.mark.parametrize("sync", SYNCS)
def test_a_nan_loss_stops_the_run_and_says_why(tmp_path, sync):
    expected = r"NaN or infinite in minibatch \d+ of worker \d, at local staleness.*optimizer.lr"
    with pytest.raises(HetpsError, match=expected):
        simulated(
            tmp_path,
            model={"dtype": "float32"},
            train={"steps": 10**9},
            optimizer={"lr": 1e30},
            sync=sync,
        )
    assert not (tmp_path / "run" / "weights.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("sync", SYNCS[:5])
def test_memory_does_not_grow_with_the_steps(tmp_path, monkeypatch, sync):
    held, begin = {}, StageExecutor.begin

    def sample(self, minibatch):
        if minibatch in (40, 140) and minibatch not in held:
            gc.collect()
            held[minibatch] = tracemalloc.get_traced_memory()[0]
        begin(self, minibatch)

    monkeypatch.setattr(StageExecutor, "begin", sample)
    monkeypatch.setattr("hetps._train.rank_log._BATCH_BYTES", 1000)  # Or full logs would count.
    tracemalloc.start()
    try:
        simulated(tmp_path, disorder=0.1, train={"steps": 150}, sync=sync, pipeline={"Nm": 2})
    finally:
        tracemalloc.stop()
    assert held[140] - held[40] < 80_000  # One kept update per step would be five times that.
