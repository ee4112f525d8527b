"""The schedules against the papers' formulas, and what runs under them really hold."""

import itertools

import pytest

import hetps
from hetps._cli import main
from hetps._core.errors import InputError
from hetps._pipeline import registry
from hetps._pipeline.registry import SCHEDULES
from hetps._pipeline.schedule import Pipeline

import reference
from support import CHUNKED, ROOT, START, X, Y, assert_close, simulated, worker, write_job

DEEP = {"sizes": [5, *[4] * 7, 3], "init": None}


def assert_sound(rows, placement, pieces, minibatches, splits):
    """From the meaning of a pipeline, without the rule that the timetable itself goes by."""
    times, parts = {}, range(len(placement))
    for stage, row in enumerate(rows):
        assert all(one[1] <= after[0] for one, after in itertools.pairwise(row))
        own = [part for part in parts if placement[part] == stage]
        for start, end, (work, p, m, chunk) in row:
            key = (work, p, stage) if work == "update" else (work, p, m, own[chunk])
            assert times.setdefault(key, (start, end)) == (start, end)
    assert len(times) == sum(map(len, rows))
    assert len(times) == minibatches * (len(rows) + pieces * len(parts) * (2 + splits))
    for p, m in itertools.product(range(1, minibatches + 1), range(pieces)):
        trip = [times["forward", p, m, n] for n in parts]
        trip += [times["backward", p, m, n] for n in reversed(parts)]
        assert all(one[1] <= after[0] for one, after in itertools.pairwise(trip))
        for part in parts:
            last = times["weight gradient" if splits else "backward", p, m, part]
            assert times["backward", p, m, part][0] <= last[0]
            assert last[1] <= times["update", p, placement[part]][0]


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_schedule_does_every_action_once_and_after_its_inputs(name):
    for stages, pieces, chunks in itertools.product(range(1, 6), (1, 2, 3, 5, 8, 11), (2, 3)):
        if (name == "2bw" and pieces < stages) or (chunks == 3 and name != "interleaved"):
            continue
        pipeline = Pipeline(SCHEDULES[name], stages, pieces, chunks)
        rows, width = pipeline.play(stages, range(1, 4)), pipeline.microbatches
        assert width == (1 if name in ("hetpipe", "pipedream") else pieces)
        assert_sound(rows, pipeline.placement(stages), width, 3, name.startswith("zero"))


def idle_share(name, stages, pieces):
    """Once the pipeline is steady, with a backward pass twice as long as a forward one."""
    rows = Pipeline(SCHEDULES[name], stages, pieces).play(stages, range(1, 4 * stages))
    updates = [end for _, end, action in rows[0] if action.work == "update"]
    start, stop = updates[stages], updates[2 * stages]
    busy = sum(max(0, min(b, stop) - max(a, start)) for row in rows for a, b, _ in row)
    return 1 - busy / (stages * (stop - start))


@pytest.mark.parametrize(("K", "M"), [(2, 4), (4, 8), (3, 9)])
def test_idle_shares_are_those_of_the_papers(K, M):
    bubbles = {"gpipe": 1, "1f1b": 1, "interleaved": 1 / 2, "zero-bubble": 1 / 3}
    for name in SCHEDULES:
        idle = bubbles.get(name, 0) * (K - 1)
        assert idle_share(name, K, M) == pytest.approx(idle / (M + idle)), name
        if (pipeline := Pipeline(SCHEDULES[name])).flushes:
            assert pipeline.bubble == pytest.approx(bubbles.get(name, 0))


@pytest.mark.parametrize(
    ("name", "delays", "traits"),
    [
        ("hetpipe", [5] * 3, {"can_share_norm"}),
        ("gpipe", [1] * 3, {"can_share_norm", "flushes", "holds_all_activations"}),
        ("1f1b", [1] * 3, {"can_share_norm", "flushes"}),
        ("interleaved", [1] * 3, {"can_share_norm", "flushes"}),
        ("zero-bubble", [1] * 3, {"can_share_norm", "flushes"}),
        ("zero-bubble-v", [1] * 3, {"can_share_norm", "flushes"}),
        ("pipedream", [3, 2, 1], {"stashes", "staggers"}),
        ("2bw", [2] * 3, {"can_share_norm", "stashes"}),
    ],
)
def test_the_traits_that_follow_from_the_actions_are_the_published_ones(name, delays, traits):
    pipeline = Pipeline(SCHEDULES[name], in_flight=5, pieces=6)
    known = ("can_share_norm", "flushes", "holds_all_activations", "stashes", "staggers")
    assert (pipeline.delays(3), {n for n in known if getattr(pipeline, n)}) == (delays, traits)


@pytest.mark.parametrize(
    ("schedule", "versions", "activations"),
    [
        ("gpipe", [1] * 4, [6] * 4),
        ("1f1b", [1] * 4, [4, 3, 2, 1]),
        ("zero-bubble", [1] * 4, [4] * 4),
        ("zero-bubble-v", [1] * 4, [7, 8, 8, 8]),  # Stage 0 would warm up with 7, but has only 6.
        ("pipedream", [4, 3, 2, 1], [4, 3, 2, 1]),
        ("2bw", [2] * 4, [4, 3, 2, 1]),
    ],
)
def test_what_each_stage_holds(tmp_path, schedule, versions, activations):
    pipeline = {"schedule": schedule, "microbatches": 6}
    step = 2 if schedule in CHUNKED else 4
    tables = [worker(4, batch_size=12, cuts=[*range(step, 15, step)])]
    summary = simulated(tmp_path, tables, model=DEEP, pipeline=pipeline).summary
    assert (summary["versions_held"], summary["activations_held"]) == (versions, activations)
    peaks = [Pipeline(SCHEDULES[schedule], pieces=6).peak(stage, 4)[:2] for stage in range(4)]
    assert peaks == [*zip(versions, activations, strict=True)]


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
        ({"pipeline": {"schedule": "gpip"}}, "Did you mean 'gpipe'"),
        ({"pipeline": {"schedule": "json:dumps"}}, "not a hetps.Schedule"),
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


@pytest.fixture(autouse=True)
def _no_registered_schedules(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def passes(stage, minibatch, works=("forward", "backward")):
    return [hetps.Action(w, minibatch, m) for w in works for m in range(stage.microbatches)]


def two_at_a_time(stage):
    """It never flushes, and fills the pipeline with two whole minibatches."""
    actions, last = [], stage.minibatches.stop - 1
    for p in range(stage.minibatches.start, last + 2):
        actions += [hetps.Action("forward", p)] * (p <= last)
        if p - 1 in stage.minibatches:
            actions += [hetps.Action("backward", p - 1), hetps.Action("update", p - 1)]
    return [actions]


@pytest.mark.parametrize(
    ("schedule", "delay"), [(hetps.Schedule.flushed(passes), 1), (hetps.Schedule(two_at_a_time), 2)]
)
def test_a_registered_schedule_trains_with_the_delay_of_its_actions(tmp_path, schedule, delay):
    hetps.register_schedule("mine", schedule)
    run = simulated(tmp_path, [worker(3), worker(2)], pipeline={"schedule": "mine"})
    expected = reference.delayed_descent(START, X, Y, [4, 4], 12, lambda *_: delay, 0.05)
    assert_close(run.weights, expected)
    assert (run.summary["local_staleness_bound"], run.failures()) == (delay - 1, {})
    with pytest.raises(hetps.HetpsError, match="is taken"):
        hetps.register_schedule("mine", schedule)


def flushed(change, **options):
    return hetps.Schedule.flushed(lambda stage, p: change(passes(stage, p), stage), **options)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (flushed(lambda each, _: each[::-1]), "stage 0 waits for ever to run 'backward'"),
        (flushed(lambda each, _: each[:-1]), "waits for ever to run 'update'"),
        (flushed(lambda each, _: each[:1] + each), "run 'forward' of minibatch 1, micro-batch 0"),
        (flushed(lambda each, _: [hetps.Action("sideways", 1), *each]), "cannot run Action"),
        (flushed(lambda each, at: each[: -1 if at.stages == 3 else None]), "with 3 stages"),
        (flushed(lambda each, _: each, placement=lambda n, _: range(n)[::-1]), "stage 0 must"),
        (hetps.Schedule(lambda stage: [passes(stage, 1)]), "never updates"),
        (passes, "is a function, not a hetps.Schedule"),
        ([passes], "is a list, not a hetps.Schedule"),
    ],
)
def test_a_faulty_schedule_is_refused_when_it_is_registered(schedule, message):
    with pytest.raises(hetps.HetpsError, match=message):
        hetps.register_schedule("faulty", schedule)


def test_a_users_schedule_is_proved_again_on_the_jobs_pipeline(tmp_path):
    hetps.register_schedule("mine", flushed(lambda each, _: each[:16]))
    with pytest.raises(InputError, match="2 stages and 9 micro-batches"):
        simulated(tmp_path, pipeline={"schedule": "mine", "microbatches": 9})


def test_the_schedule_in_the_manual_trains_by_its_modules_name(tmp_path):
    page = (ROOT / "docs/how-to/write-a-schedule.md").read_text()
    (tmp_path / "my_schedules.py").write_text(page.split("```python")[1].split("```")[0])
    run = simulated(tmp_path, [worker(3)], pipeline={"schedule": "my_schedules:eager"})
    assert_close(run.weights, reference.delayed_descent(START, X, Y, [4], 12, lambda *_: 1, 0.05))
    assert (run.summary["activations_held"], run.failures()) == ([4, 3, 1], {})
