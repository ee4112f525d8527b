"""The mode "groups"."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetps._sync.messages import Push
from hetps._sync.mixing import ConnectedComponents, GroupSettings
from hetps._sync.modes.groups import GroupGenerator

import reference
from support import START, X, Y, assert_close, launched, scratch, simulated, worker


def serial_groups(run, sizes, lr=0.05):
    """Each member takes one step of SGD on its own weights, and then all get their mean."""
    sampler, copies, steps = reference.rounds(len(Y), sizes), [START] * len(sizes), [0] * len(sizes)
    batches = [next(sampler) for _ in range(12)]
    for group in run.history.groups:
        for i in (i for i, step in zip(group.members, group.steps, strict=True) if step > steps[i]):
            rows, steps[i] = batches[steps[i]][i], steps[i] + 1
            rate = lr * len(sizes) * len(rows) / sum(map(len, batches[steps[i] - 1]))
            slopes = reference.gradient(copies[i], X[rows], Y[rows]) if len(rows) else {}
            copies[i] = {k: v - rate * slopes.get(k, 0) for k, v in copies[i].items()}
        mean = {k: np.mean([copies[i][k] for i in group.members], axis=0) for k in START}
        copies = [mean if i in group.members else copy for i, copy in enumerate(copies)]
    return copies[0]


@settings(max_examples=20)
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


@pytest.mark.launches
def test_groups_on_real_ranks_equal_a_serial_loop_over_the_recorded_groups(tmp_path):
    tables = [worker(2), worker(), worker(slowdown=20)]
    result, run = launched(tmp_path, tables, ranks=4, sync={"mode": "groups", "group_size": 2})
    assert result.returncode == 0, result.stderr
    assert 2 in {len(group.members) for group in run.history.groups}
    assert_close(run.weights, serial_groups(run, [4] * 3))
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


def test_a_group_generator_that_lets_workers_stay_apart_fails_the_audit(tmp_path, monkeypatch):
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
