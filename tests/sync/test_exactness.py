"""Simulated runs, in many orders of events, against serial loops."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetps._pipeline.registry import SCHEDULES

import reference
from support import CHUNKED, START, X, Y, assert_close, scratch, simulated, worker

SGD = {"lr": 0.05, "momentum": 0.5, "weight_decay": 0.01}
CUTS = {1: [[], [], []], 2: [[2], [1], [4]], 3: [[1, 2], [2, 4], [3, 4]]}


@st.composite
def workers(draw):
    cuts = st.sets(st.integers(1, 4), max_size=2).map(sorted)
    return [
        worker(
            len(own) + 1,
            cuts=own,
            batch_size=draw(st.integers(1, 9)),
            slowdown=draw(st.sampled_from([1, 8])),
        )
        for own in draw(st.lists(cuts, min_size=1, max_size=3))
    ]


def serial(tables, steps, sees, combine="mean", clip=None):
    sizes = [table["batch_size"] for table in tables]
    return reference.stale_sgd(START, X, Y, sizes, steps, sees, *SGD.values(), combine, clip)


@pytest.mark.parametrize(
    ("count", "stages", "Nm", "D"),
    # A third of all combinations, in which any values of any three of these meet.
    [(*each, sum(each) % 3) for each in itertools.product([1, 2, 3], [1, 2, 3], [1, 2, 3, 4])],
)
def test_deterministic_wsp_equals_the_serial_loop(tmp_path, count, stages, Nm, D):
    tables = [worker(stages, cuts=CUTS[stages][n], batch_size=3 + n) for n in range(count)]
    run = simulated(
        tmp_path,
        tables,
        order=Nm + D,
        train={"steps": 21},
        optimizer=SGD,
        sync={"D": D, "deterministic": True},
        pipeline={"Nm": Nm},
    )
    assert_close(run.weights, serial(tables, 21, reference.least_seen(Nm, Nm, D, count)))


@pytest.mark.parametrize("remedy", [{"damping": 0.5}, {"lookahead": True}])
def test_a_remedy_follows_the_staleness_that_each_minibatch_had(tmp_path, remedy):
    tables = [worker(2), worker(3, slowdown=4)]
    run = simulated(tmp_path, tables, optimizer=SGD | remedy, sync={"D": 2})
    expected = reference.stale_sgd(START, X, Y, [4, 4], 12, run.sees(), *SGD.values(), **remedy)
    assert_close(run.weights, expected)
    assert run.failures() == {}


def test_bsp_with_a_delay_takes_the_remedies_and_replays(tmp_path):
    tables = {"pipeline": {"schedule": "2bw"}, "optimizer": SGD | {"damping": 1}}
    run = simulated(tmp_path, **tables)
    expected = reference.delayed_descent(START, X, Y, [8], 12, lambda *_: 2, 0.025, 0.5, 0.01)
    assert_close(run.weights, expected)
    assert run.failures() == {}


def fitted(tables, schedule):
    """Five layers make only two stages of two chunks."""
    if schedule not in CHUNKED:
        return tables
    deep = {"devices": ["cpu"] * 2, "cuts": [1, 2, 4]}
    return [table | deep if table["cuts"] else table for table in tables]


def delay(schedule, Nm, table, name):
    stage = sum(cut <= int(name.split(".")[0]) for cut in table["cuts"])
    return {"hetpipe": Nm, "pipedream": len(table["devices"]) - stage, "2bw": 2}.get(schedule, 1)


@pytest.mark.parametrize("mode", ["wsp", "ssp", "asp"])
@pytest.mark.parametrize("schedule", SCHEDULES)
@settings(max_examples=5)
@given(
    tables=workers(),
    Nm=st.integers(1, 4),
    D=st.integers(0, 2),
    servers=st.integers(1, 4),
    lazy=st.booleans(),
    exact=st.booleans(),
    combine=st.sampled_from(["mean", "sum"]),
    clip=st.sampled_from([None, 0.7]),
    steps=st.integers(1, 18),
    order=st.integers(0, 10**6),
)
def test_any_run_keeps_its_bounds_and_did_what_it_recorded(
    schedule, mode, tables, Nm, D, servers, lazy, exact, combine, clip, steps, order
):
    exact, pull = exact and mode != "asp", "lazy" if lazy and mode != "asp" else "eager"
    sync = {"mode": mode, "D": D, "servers": servers, "pull": pull, "combine": combine}
    tables, clip = fitted(tables, schedule), None if schedule == "pipedream" else clip
    with scratch() as folder:
        run = simulated(
            folder,
            tables,
            order,
            train={"steps": steps},
            optimizer=SGD | {"clip_norm": clip},
            sync=sync | {"deterministic": exact},
            pipeline={"schedule": schedule, "Nm": Nm, "microbatches": 3},
        )
        sees = run.sees()
        assert_close(run.weights, serial(tables, steps, sees, combine, clip))
        assert run.failures() == {}
    wave, bound = Nm if mode == "wsp" else 1, 99 if mode == "asp" else D
    for i, p, name in itertools.product(range(len(tables)), range(1, steps + 1), START):
        least = reference.least_seen(delay(schedule, Nm, tables[i], name), wave, bound, len(tables))
        assert (np.equal if exact else np.greater_equal)(sees(i, p, name), least(i, p, name)).all()
        if schedule in ("pipedream", "2bw"):
            assert sees(i, p, name)[i] == least(i, p, name)[i]


@pytest.mark.parametrize("schedule", SCHEDULES)
@settings(max_examples=5)
@given(
    tables=workers(),
    Nm=st.integers(1, 3),
    servers=st.integers(0, 3),
    clip=st.sampled_from([None, 0.7]),
    order=st.integers(0, 999),
)
def test_bsp_is_one_optimizer_on_whole_rounds(schedule, tables, Nm, servers, clip, order):
    tables, clip = fitted(tables, schedule), None if schedule == "pipedream" else clip
    pipeline = {"schedule": schedule, "Nm": Nm, "microbatches": 3}
    sync = {"mode": "bsp", "servers": servers, "deterministic": schedule == "hetpipe"}
    expected = reference.delayed_descent(
        *(START, X, Y, [table["batch_size"] for table in tables], 12),
        lambda i, name: delay(schedule, Nm, tables[i], name),
        *SGD.values(),
        clip,
    )
    with scratch() as folder:
        optimizer = SGD | {"clip_norm": clip}
        run = simulated(folder, tables, order, optimizer=optimizer, sync=sync, pipeline=pipeline)
        assert_close(run.weights, expected)
        assert run.failures() == {}


@pytest.mark.parametrize("mode", ["wsp", "bsp", "groups"])
@pytest.mark.parametrize("schedule", SCHEDULES)
@settings(max_examples=2)
@given(tables=workers(), target=st.sampled_from([0.45, 0.6, 0.75]), order=st.integers(0, 999))
def test_any_run_can_become_quiescent_early_and_go_on(schedule, mode, tables, target, order):
    with scratch() as folder:
        run = simulated(
            folder,
            fitted(tables, schedule),
            order,
            train={"steps": 24, "eval_every": 3, "target_accuracy": target},
            optimizer={"lr": 0.3},
            sync={"mode": mode, "deterministic": mode == "wsp" and order % 2 == 1},
            pipeline={"schedule": schedule, "Nm": 2, "microbatches": 3},
        )
        assert run.failures() == {}
        assert run.summary["stopped"] == "completed" or run.summary["test_accuracy"] >= target


@pytest.mark.parametrize("servers", [0, 2])
def test_bsp_with_minibatches_in_flight_replays(tmp_path, servers):
    sync = {"mode": "bsp", "servers": servers}
    run = simulated(tmp_path, [worker(3), worker(2, count=2)], sync=sync, pipeline={"Nm": 3})
    assert run.failures() == {}


def test_deterministic_runs_repeat_bit_for_bit_and_others_do_not():
    def outcomes(deterministic):
        for order in range(6):
            with scratch() as folder:
                run = simulated(
                    folder,
                    [worker(2), worker(3), worker(1)],
                    order,
                    model={"dtype": "float32", "init": None},
                    data={"shuffle": True},
                    optimizer={"name": "adam"},
                    sync={"D": 1, "servers": 2, "deterministic": deterministic},
                )
                scores = tuple((row["loss"], row["test_loss"]) for row in run.metrics)
                yield (run.folder / "weights.safetensors").read_bytes(), scores

    assert len(set(outcomes(True))) == 1
    assert len(set(outcomes(False))) > 1


def test_starting_weights_do_not_depend_on_the_layout():
    def start(tables, sync, seed=0):
        with scratch() as folder:
            model = {"init": None, "sizes": [5, 400, 3]}
            keys = {"model": model, "optimizer": {"lr": 0}, "train": {"seed": seed}}
            return simulated(folder, tables, sync=sync, **keys).weights

    first = start([worker(1)], {"mode": "bsp"})
    assert_close(start([worker(3), worker(2)], {"servers": 3}), first)
    assert not np.allclose(start([worker(1)], {}, seed=1)["0.weight"], first["0.weight"])
    assert first["0.weight"].std() == pytest.approx((2 / 5) ** 0.5, rel=0.1)
    assert not first["0.bias"].any()
