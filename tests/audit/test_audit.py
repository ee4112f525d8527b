"""The audit must fail when something is wrong."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from hetps._cli import main
from hetps._sync import server
from hetps._sync.controller import StalenessController
from hetps._sync.replica import Replica

from support import FORMATS, START, Run, simulated, worker

UNEQUAL = [worker(2), worker(2, slowdown=10)]


@pytest.fixture
def run(tmp_path):
    return simulated(tmp_path, UNEQUAL, train={"steps": 24}, sync={"D": 1})


def doctor(run, change):
    path = run.folder / "record.jsonl"
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    change(entries)
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))


def uses(entries, minibatch=12, worker=0):
    wanted = {"type": "use", "worker": worker, "minibatch": minibatch, "block": 0}
    return [entry for entry in entries if wanted.items() <= entry.items()]


def first_addition(entries):
    return next(entry for entry in entries if entry["type"] == "add")


def set_sees(index, value, passes=slice(None)):
    def change(entries):
        for use in uses(entries)[passes]:
            use["sees"][index] = value

    return change


def test_an_honest_run_passes(run, capsys):
    assert main(["audit", str(run.folder), "--replay"]) == 0
    assert "bit for bit" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("topic", "change"),
    [
        ("local staleness", set_sees(0, 9)),
        ("local staleness", set_sees(0, 12)),
        ("global staleness", set_sees(1, 6)),
        ("global staleness", set_sees(1, 26)),
        ("provenance", set_sees(1, 9)),
        ("passes", set_sees(0, 3, passes=slice(1, 2))),
        ("passes", lambda entries: entries.remove(uses(entries)[0])),
        ("passes", lambda entries: entries.insert(1, uses(entries)[0])),
        ("exactly once", lambda entries: entries.remove(first_addition(entries))),
        ("exactly once", lambda entries: entries.insert(1, first_addition(entries))),
        ("exactly once", lambda entries: entries[-1].update(minibatches=[22, 24])),
        ("files", lambda entries: entries[0]["rule"].update(bound=9)),
        ("files", lambda entries: entries[-1].update(weights_sha256="0")),
    ],
)
def test_a_doctored_record_fails(run, topic, change):
    doctor(run, change)
    assert topic in run.failures()
    assert main(["audit", str(run.folder)]) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda entries: entries.pop(),
        lambda entries: entries.pop(0),
        lambda entries: entries.clear(),
        lambda entries: entries[0]["rule"].update(wave=0),
        lambda entries: uses(entries)[0].update(sees=[1]),
        lambda entries: uses(entries)[0].update(block=7),
        lambda entries: uses(entries)[0].update(minibatch="x"),
        lambda entries: first_addition(entries).update(workers=[5]),
    ],
)
def test_a_damaged_record_fails_in_one_line(run, capsys, change):
    doctor(run, change)
    assert main(["audit", str(run.folder)]) == 1
    assert capsys.readouterr().err.count("\n") == 1


def test_only_replay_sees_through_a_lie_within_the_bounds(run):
    def claim_fresher_weights(entries):
        use = next(use for p in range(5, 20) for use in uses(entries, p) if use["sees"][0] == p - 2)
        for lying in uses(entries, use["minibatch"]):
            lying["sees"][0] += 1

    doctor(run, claim_fresher_weights)
    assert run.failures(replay=False) == {}
    assert list(run.failures()) == ["replay"]


@pytest.mark.parametrize("pull", ["eager", "lazy"])
def test_a_server_with_an_off_by_one_bound_fails(tmp_path, monkeypatch, pull):
    monkeypatch.setattr(
        server,
        "StalenessController",
        lambda rule, *rest: StalenessController(replace(rule, bound=rule.bound + 1), *rest),
    )
    run = simulated(tmp_path, UNEQUAL, train={"steps": 24}, sync={"D": 1, "pull": pull})
    assert list(run.failures()) == ["global staleness"]


def test_a_server_that_loses_a_push_but_logs_it_fails_the_replay(tmp_path, monkeypatch):
    apply = server.ServerShard._apply

    def lossy(self, worker, received):
        push, (update,), borrowed = received
        return apply(self, worker, (push, [update * (push.last != 4)], borrowed))

    monkeypatch.setattr(server.ServerShard, "_apply", lossy)
    assert list(simulated(tmp_path, UNEQUAL).failures()) == ["replay"]


def test_a_worker_that_uses_other_numbers_than_its_tag_says_fails_the_replay(tmp_path, monkeypatch):
    plus = Replica._plus
    monkeypatch.setattr(
        Replica,
        "_plus",
        lambda self, version, own: plus(
            self, version, replace(own, values=np.zeros_like(own.values))
        ),
    )
    assert list(simulated(tmp_path, UNEQUAL).failures()) == ["replay"]


def test_versions_prints_one_line_per_worker_minibatch_and_parameter(tmp_path, capsys):
    tables, sync = [worker(2), worker(3)], {"deterministic": True, "servers": 2}
    run = simulated(tmp_path, tables, sync=sync, pipeline={"Nm": 4})
    assert main(["audit", str(run.folder), "--versions"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(set(lines)) == len(lines) == 2 * 12 * len(START)
    assert '{"worker": 0, "minibatch": 7, "parameter": "0.weight", "sees": [3, 0]}' in lines
    assert '{"worker": 0, "minibatch": 8, "parameter": "0.weight", "sees": [4, 4]}' in lines


def test_a_folder_without_a_record_is_bad_input(tmp_path, capsys):
    assert main(["audit", str(tmp_path)]) == 2
    assert "record.jsonl does not exist" in capsys.readouterr().err


def test_a_run_folder_of_format_1_still_opens(tmp_path):
    run = Run(shutil.copytree(FORMATS / "run-1", tmp_path / "run"))
    assert run.failures() == {}
    assert run.summary["format"] == 1


def test_a_record_of_a_later_format_asks_for_an_upgrade(run, capsys):
    doctor(run, lambda entries: entries[0].update(format=2, rule="new"))
    assert main(["audit", str(run.folder)]) == 2
    assert "upgrade" in capsys.readouterr().err
