"""Simulated runs, in many orders of events, against serial loops."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
from support import START, X, Y, assert_close, scratch, simulated, worker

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


def serial(tables, steps, sees, combine="mean"):
    sizes = [table["batch_size"] for table in tables]
    return reference.stale_sgd(START, X, Y, sizes, steps, sees, *SGD.values(), combine)


@pytest.mark.parametrize(
    ("count", "stages", "Nm", "D"),
    list(itertools.product([1, 2, 3], [1, 2, 3], [1, 2, 3, 4], [0, 1, 2])),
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


@settings(max_examples=250)
@given(
    tables=workers(),
    mode=st.sampled_from(["wsp", "ssp", "asp"]),
    schedule=st.sampled_from(["hetpipe", "1f1b"]),
    Nm=st.integers(1, 4),
    D=st.integers(0, 2),
    servers=st.integers(1, 4),
    lazy=st.booleans(),
    exact=st.booleans(),
    combine=st.sampled_from(["mean", "sum"]),
    steps=st.integers(1, 18),
    order=st.integers(0, 10**6),
)
def test_any_run_keeps_its_bounds_and_did_what_it_recorded(
    tables, mode, schedule, Nm, D, servers, lazy, exact, combine, steps, order
):
    exact, pull = exact and mode != "asp", "lazy" if lazy and mode != "asp" else "eager"
    sync = {"mode": mode, "D": D, "servers": servers, "pull": pull, "combine": combine}
    least = reference.least_seen(
        Nm if schedule == "hetpipe" else 1,
        Nm if mode == "wsp" else 1,
        99 if mode == "asp" else D,
        len(tables),
    )
    with scratch() as folder:
        run = simulated(
            folder,
            tables,
            order,
            train={"steps": steps},
            optimizer=SGD,
            sync=sync | {"deterministic": exact},
            pipeline={"schedule": schedule, "Nm": Nm, "microbatches": 3},
        )
        sees = run.sees()
        assert_close(run.weights, serial(tables, steps, sees, combine))
        assert run.failures() == {}
    for key in itertools.product(range(len(tables)), range(1, steps + 1), START):
        compare = np.equal if exact else np.greater_equal
        assert compare(sees(*key), least(*key)).all()


@settings(max_examples=80)
@given(
    tables=workers(), delay=st.integers(0, 3), servers=st.integers(0, 3), order=st.integers(0, 999)
)
def test_bsp_is_one_process_on_the_whole_round(tables, delay, servers, order):
    pipeline = {"Nm": delay} if delay else {"schedule": "1f1b", "microbatches": 3}
    with scratch() as folder:
        sync = {"mode": "bsp", "servers": servers, "deterministic": delay > 1}
        run = simulated(folder, tables, order, optimizer=SGD, sync=sync, pipeline=pipeline)
        whole = sum(table["batch_size"] for table in tables)
        expected = reference.delayed_descent(START, X, Y, whole, 12, max(1, delay), *SGD.values())
        assert_close(run.weights, expected)
        assert run.failures() == {}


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
