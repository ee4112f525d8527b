"""The mode "groups", and researchers' own optimizers and policies."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetps._audit.checks import worst_staleness
from hetps._core.errors import InputError
from hetps._sync import controller
from hetps._sync.messages import Push
from hetps._sync.mixing import ConnectedComponents, GroupSettings
from hetps._sync.modes.groups import GroupGenerator

import reference
from support import ROOT, START, X, Y, assert_close, scratch, simulated, worker

UNEQUAL = [worker(2), worker(1, slowdown=30)]


def serial_groups(run, sizes, lr=0.05):
    """Each member takes one step of SGD on its own weights, and then all get their mean."""
    deal, copies, steps = reference.rounds(len(Y), sizes), [START] * len(sizes), [0] * len(sizes)
    dealt = [next(deal) for _ in range(12)]
    for group in run.history.groups:
        for i in (i for i, step in zip(group.members, group.steps, strict=True) if step > steps[i]):
            rows, steps[i] = dealt[steps[i]][i], steps[i] + 1
            rate = lr * len(sizes) * len(rows) / sum(map(len, dealt[steps[i] - 1]))
            slopes = reference.gradient(copies[i], X[rows], Y[rows]) if len(rows) else {}
            copies[i] = {k: v - rate * slopes.get(k, 0) for k, v in copies[i].items()}
        mean = {k: np.mean([copies[i][k] for i in group.members], axis=0) for k in START}
        copies = [mean if i in group.members else copy for i, copy in enumerate(copies)]
    return copies[0]


@settings(max_examples=30)
@given(
    shapes=st.lists(st.tuples(st.integers(1, 3), st.sampled_from([1, 20])), min_size=1, max_size=5),
    size=st.integers(2, 4),
    order=st.integers(0, 999),
)
def test_groups_equal_a_serial_loop_over_the_recorded_groups(shapes, size, order):
    tables = [worker(stages, slowdown=slowdown) for stages, slowdown in shapes]
    with scratch() as folder:
        run = simulated(folder, tables, order, sync={"mode": "groups", "group_size": size})
        assert_close(run.weights, serial_groups(run, [4] * len(tables)))
        assert run.failures() == {}


@pytest.mark.parametrize("schedule", ["hetpipe", "pipedream", "2bw"])
def test_groups_with_minibatches_in_flight_replay(tmp_path, schedule):
    tables, pipeline = [worker(3, count=2), worker(2, slowdown=4)], {"schedule": schedule}
    assert simulated(tmp_path, tables, sync={"mode": "groups"}, pipeline=pipeline).failures() == {}


def test_a_straggler_delays_only_its_own_group(tmp_path):
    tables = [worker(count=3), worker(slowdown=100)]
    groups = simulated(tmp_path, tables, sync={"mode": "groups"}, disorder=0).history.groups
    first = next(group for group in groups if 3 in group.members)
    assert first.steps[0] > 3


def test_two_cliques_are_made_to_meet():
    generator, steps, formed = GroupGenerator([0] * 4, GroupSettings(2, patience=6)), [0] * 4, []
    for number in itertools.islice(itertools.cycle(range(4)), 40):
        steps[number] += 1
        formed += [g.members for g in generator.handle(number, Push(steps[number], steps[number]))]
    assert formed[:7] == [(0, 1), (2, 3)] * 3 + [(0, 2)]


def test_a_matchmaker_that_lets_workers_stay_apart_fails_the_audit(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ConnectedComponents, "must_join", lambda *_: False)
        tables = [worker(count=2), worker(slowdown=3000)]
        train = {"steps": 30, "eval_every": 30}  # An evaluation would wait for the straggler.
        run = simulated(tmp_path, tables, train=train, sync={"mode": "groups"})
    assert list(run.failures()) == ["mixing"]


@pytest.mark.parametrize(
    ("change", "topic"),
    [
        (lambda entry: entry if entry["holder"] else entry | {"steps": [9, 9]}, "groups"),
        (lambda entry: None, "exactly once"),
    ],
)
def test_a_doctored_group_fails_the_audit(tmp_path, change, topic):
    run = simulated(tmp_path, [worker(2, count=2)], sync={"mode": "groups"})
    path = run.folder / "record.jsonl"
    entries = map(json.loads, path.read_text().splitlines())
    changed = (change(entry) if entry.get("number") == 3 else entry for entry in entries)
    path.write_text("".join(json.dumps(entry) + "\n" for entry in changed if entry))
    assert topic in run.failures()


@pytest.mark.parametrize("servers", [1, 3])
def test_dc_asgd_equals_its_serial_loop(tmp_path, servers):
    optimizer = {"custom": f"{ROOT}/examples/dc_asgd.py:make", "lr": 0.5}
    sync = {"mode": "ssp", "servers": servers, "deterministic": True}
    run = simulated(
        tmp_path, [worker(2), worker(3)], optimizer=optimizer, sync=sync, train={"steps": 5}
    )
    # Both run on the round's weights, so the second's gradient lands on the first's update.
    weights, deal = START, reference.rounds(len(Y), [4, 4])
    for _ in range(5):
        stale = weights
        for rows in next(deal):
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
