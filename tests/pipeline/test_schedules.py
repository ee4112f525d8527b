"""The schedules as pure functions, and what runs under them really hold."""

import itertools
from collections import Counter

import pytest

from hetps._cli import main
from hetps._core.errors import HetpsError, InputError
from hetps._pipeline.checker import timetable
from hetps._pipeline.schedules.built_in import SCHEDULES, StagePosition, Work

from support import simulated, worker, write_job

DEEP = {"sizes": [5, *[4] * 7, 3], "init": None}


def table(name, stages, pieces, chunks=1, minibatches=1):
    delays = {"hetpipe": [stages] * stages, "pipedream": range(stages, 0, -1), "2bw": [2] * stages}
    place = StagePosition(0, stages, range(1, minibatches + 1), pieces, chunks)
    return timetable(SCHEDULES[name], place, delays.get(name, [1] * stages), name == "zero-bubble")


@pytest.mark.parametrize("name", SCHEDULES)
def test_no_schedule_deadlocks_and_each_does_every_action_once(name):
    widths = [1] if name in ("hetpipe", "pipedream") else range(1, 11)
    depths = [1, 2, 3] if name == "interleaved" else [1]
    for stages, pieces, chunks in itertools.product(range(1, 7), widths, depths):
        if name == "2bw" and pieces < stages:
            continue
        passes = 3 * pieces * chunks
        due = {Work.FORWARD: passes, Work.BACKWARD: passes, Work.UPDATE: 3}
        due |= {Work.WEIGHTS: passes} if name == "zero-bubble" else {}
        for row in table(name, stages, pieces, chunks, minibatches=3):
            assert Counter(action.work for action in {action for _, _, action in row}) == due


def test_a_schedule_that_deadlocks_is_found():
    def backward_first(place):
        return [iter(sorted(SCHEDULES["gpipe"](place)[0], key=lambda action: action.work.name))]

    with pytest.raises(HetpsError, match="deadlocks: stage 0 at backward"):
        timetable(backward_first, StagePosition(0, 2, range(1, 2), 2), [1, 1])


@pytest.mark.parametrize(("stages", "pieces"), [(2, 4), (4, 8), (3, 9)])
def test_idle_ticks_are_those_of_the_formulas(stages, pieces):
    def idle(name, chunks=1, width=pieces, minibatches=1):
        rows = table(name, stages, width, chunks, minibatches)
        return max(row[-1][1] for row in rows) / chunks - 3 * width * minibatches

    fill = 3 * (stages - 1)
    assert idle("gpipe") == idle("1f1b") == 2 * idle("interleaved", 2) == fill
    assert idle("zero-bubble") == stages - 1
    assert idle("2bw", minibatches=9) == idle("pipedream", width=1, minibatches=9) == fill


@pytest.mark.parametrize(
    ("schedule", "versions", "activations"),
    [
        ("gpipe", [1] * 4, [6] * 4),
        ("1f1b", [1] * 4, [4, 3, 2, 1]),
        ("zero-bubble", [1] * 4, [4] * 4),
        ("pipedream", [4, 3, 2, 1], [4, 3, 2, 1]),
        ("2bw", [2] * 4, [4, 3, 2, 1]),
    ],
)
def test_what_each_stage_holds(tmp_path, schedule, versions, activations):
    pipeline = {"schedule": schedule, "microbatches": 6}
    tables = [worker(4, batch_size=12, cuts=[4, 8, 12])]
    summary = simulated(tmp_path, tables, model=DEEP, pipeline=pipeline).summary
    assert (summary["versions_held"], summary["activations_held"]) == (versions, activations)


def test_a_dry_run_draws_the_schedule(tmp_path, capsys):
    job = write_job(tmp_path, [worker(2)], pipeline={"schedule": "1f1b", "microbatches": 2})
    assert main(["train", str(job), "--dry-run"]) == 0
    text = capsys.readouterr().out
    assert "stage 0  F1 F2 .  .  B1 -- .  B2 --|F1" in text
    assert "stage 1  .  F1 B1 -- F2 B2 --|.  .  .  F1" in text


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"pipeline": {"schedule": "2bw", "microbatches": 1}}, "microbatches to 2 or more"),
        ({"pipeline": {"schedule": "pipedream"}, "optimizer": {"clip_norm": 1}}, "global norm"),
        ({"pipeline": {"schedule": "interleaved", "chunks": 3}}, "2 stages of 3 chunks, but"),
        ({"sync": {"mode": "groups", "servers": 1}}, "has no server"),
        ({"sync": {"mode": "groups", "deterministic": True}}, "whoever is ready"),
        ({"sync": {"mode": "asp", "policy": "a:b"}}, "varies D"),
        ({"sync": {"deterministic": True, "policy": "a:b"}}, "follows the timing"),
        ({"sync": {"mode": "bsp"}, "optimizer": {"custom": "a:b"}}, "at a server"),
    ],
)
def test_what_does_not_combine_is_refused_with_the_reason(tmp_path, tables, message):
    with pytest.raises(InputError, match=message):
        simulated(tmp_path, **tables)
