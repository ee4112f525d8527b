"""Users' own optimizers and staleness policies."""

import numpy as np
import pytest

from hetps._audit.checks import worst_staleness
from hetps._core.errors import InputError
from hetps._sync import controller

import reference
from support import ROOT, START, X, Y, assert_close, simulated, worker

UNEQUAL = [worker(2), worker(1, slowdown=30)]


@pytest.mark.parametrize("servers", [1, 3])
def test_dc_asgd_equals_its_serial_loop(tmp_path, servers):
    optimizer = {"custom": f"{ROOT}/examples/dc_asgd.py:make", "lr": 0.5}
    sync = {"mode": "ssp", "servers": servers, "deterministic": True}
    run = simulated(
        tmp_path, [worker(2), worker(3)], optimizer=optimizer, sync=sync, train={"steps": 5}
    )
    # Both run on the round's weights, so the second's gradient lands on the first's update.
    weights, sampler = START, reference.rounds(len(Y), [4, 4])
    for _ in range(5):
        stale = weights
        for rows in next(sampler):
            g = reference.gradient(stale, X[rows], Y[rows])
            weights = {
                k: w - 0.25 * (g[k] + 0.04 * g[k] ** 2 * (w - stale[k])) for k, w in weights.items()
            }
    assert_close(run.weights, weights)
    assert run.failures() == {}


@pytest.mark.parametrize("mode", ["wsp", "asp"])
def test_an_optimizer_is_told_each_updates_staleness_and_replays(tmp_path, mode):
    (tmp_path / "damped.py").write_text(f"""
def make():
    def damp(update):
        with open({str(tmp_path / "log")!r}, "a") as log:
            print(update.worker, update.minibatch, update.staleness, file=log)
        return update.step / (1 + update.staleness)
    return damp
""")
    sync = {"mode": mode, "D": 1}
    run = simulated(
        tmp_path,
        [worker(), worker(slowdown=9)],
        optimizer={"custom": "damped:make"},
        sync=sync,
        pipeline={"Nm": 2},
    )
    told, sees, applied = np.loadtxt(tmp_path / "log", int), run.sees(), np.zeros(2, int)
    for number, minibatch, staleness in told:
        assert staleness == np.maximum(0, applied - sees(number, minibatch, "0.weight")).sum()
        applied[number] = minibatch
    assert told[:, 2].max() > 2
    assert run.failures() == {}


def with_policy(folder, source):
    (folder / "policy.py").write_text(f"def make(): return {source}")
    sync = {"mode": "ssp", "D": 3, "policy": "policy:make"}
    return simulated(folder, UNEQUAL, train={"steps": 24}, sync=sync)


def test_a_policy_varies_the_bound(tmp_path):
    run = with_policy(tmp_path, "lambda clocks: 0 if min(clocks) < 10 else 3")
    lags = {p: p - 1 - run.sees()(0, p, "0.weight")[1] for p in (*range(1, 11), 20)}
    assert lags == dict.fromkeys(range(1, 11), 0) | {20: 3}
    assert run.failures() == {}


def test_a_server_that_ignores_its_policy_fails_the_audit(tmp_path, monkeypatch):
    answer = controller.Answer
    monkeypatch.setattr(controller, "Answer", lambda to, until, bound: answer(to, until + 1, bound))
    assert list(with_policy(tmp_path, "lambda clocks: 1").failures()) == ["global staleness"]


def test_a_policy_may_not_pass_the_jobs_bound(tmp_path):
    with pytest.raises(InputError, match=r"chose D = 4.*from 0 to sync.D, which is 3"):
        with_policy(tmp_path, "lambda clocks: 4")


def test_the_example_of_a_policy_loosens_the_bound_and_can_stop_early(tmp_path):
    sync = {"D": 4, "policy": f"{ROOT}/examples/dynamic_bound.py:make"}
    train = {"steps": 500, "max_seconds": 15.0}
    run = simulated(tmp_path, UNEQUAL, train=train, sync=sync)
    assert run.summary["stopped"] == "max_seconds"
    assert worst_staleness(run.history)[1] > 2
    assert run.failures() == {}
