"""The rule, and how a run behaves at its edge."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetps._audit.checks import worst_staleness
from hetps._sync.controller import StalenessController
from hetps._sync.links import ServerLink
from hetps._sync.messages import Answer, Apply, Close, Pull, Push
from hetps._sync.staleness import Staleness

from support import simulated, worker


@given(st.integers(1, 6), st.integers(0, 5))
def test_the_global_threshold_is_hetpipes(Nm, D):
    rule, s_local = Staleness(Nm, Nm, D), Nm - 1
    assert rule.global_threshold == (D + 1) * (s_local + 1) + s_local - 1
    assert rule.global_threshold == max(p - 1 - rule.others(p) for p in range(1, 200))


@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 5), st.integers(0, 40))
def test_a_snapshot_serves_just_the_minibatches_that_it_satisfies(delay, wave, bound, updates):
    rule = Staleness(delay, wave, bound)
    last = rule.last_served_by(updates)
    assert rule.others(last) <= updates < rule.others(last + 1)


def test_the_controller_holds_minibatch_8_until_the_peer_has_pushed():
    controller = StalenessController(Staleness(4, 4, 0), [0, 0])
    assert list(controller.handle(0, Pull(1))) == [Answer(0, serves_until=7)]
    assert list(controller.handle(0, Push(1, 4))) == [Apply(0)]
    assert list(controller.handle(0, Pull(8))) == []
    assert list(controller.handle(1, Push(1, 4))) == [Apply(1), Answer(0, serves_until=11)]


def test_a_closed_worker_holds_nobody_back():
    controller = StalenessController(Staleness(1, 1, 0), [0, 0])
    assert [*controller.handle(0, Push(1, 1)), *controller.handle(0, Pull(2))] == [Apply(0)]
    assert list(controller.handle(1, Close())) == [Answer(0, serves_until=2)]


@pytest.mark.parametrize("pull", ["eager", "lazy"])
@pytest.mark.parametrize(("Nm", "D"), [(1, 0), (2, 1), (4, 0), (3, 2)])
def test_a_fast_worker_reaches_the_bound_and_never_passes_it(tmp_path, Nm, D, pull):
    run = simulated(
        tmp_path,
        [worker(2), worker(2, slowdown=10)],
        disorder=0.2,
        train={"steps": 40},
        sync={"D": D, "pull": pull},
        pipeline={"Nm": Nm},
    )
    assert worst_staleness(run.history) == (Nm - 1, (D + 1) * Nm + Nm - 2)


def test_asp_lets_a_fast_worker_run_away(tmp_path):
    tables = [worker(1), worker(1, slowdown=20)]
    run = simulated(tmp_path, tables, disorder=0, train={"steps": 40}, sync={"mode": "asp"})
    assert worst_staleness(run.history)[1] > 30


@pytest.mark.parametrize(("pull", "pulls"), [("eager", range(20, 21)), ("lazy", range(4, 9))])
def test_lazy_workers_pull_only_when_they_must(tmp_path, monkeypatch, pull, pulls):
    seen, original = [], ServerLink.pull
    monkeypatch.setattr(ServerLink, "pull", lambda *args: (seen.append(args), original(*args)))
    sync = {"D": 3, "pull": pull}
    simulated(tmp_path, [worker(1)], train={"steps": 40}, sync=sync, pipeline={"Nm": 2})
    assert len(seen) in pulls


@pytest.mark.parametrize("Nm", [1, 2, 3])
def test_nm_minibatches_are_in_flight(tmp_path, Nm):
    run = simulated(tmp_path, [worker(3, slowdown=[1, 9, 9])], disorder=0, pipeline={"Nm": Nm})
    in_flight = most = 0
    for event in json.loads((run.folder / "trace.json").read_text())["traceEvents"]:
        if event["pid"] == 0:
            in_flight += {"forward": 1, "backward": -1}.get(event["name"], 0)
            most = max(most, in_flight)
    assert most == Nm
