"""A run that is cut off and resumed, under its own layout or another."""

import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetps._core.errors import InputError
from hetps._data.dataset import DataSplit
from hetps._report.page import render
from hetps._sync.replica import Replica
from hetps._train import job_file
from hetps._train.checkpoint.state_dict import LocalStateDict

import reference
from support import START, X, Y, assert_close, crash, scratch, simulated, worker

EXACT = {"D": 1, "deterministic": True}
ADAM = {"name": "adam", "lr": 0.01, "lr_schedule": "cosine", "clip_norm": 0.5, "lookahead": True}
SPLIT = {"devices": [["cpu", "cpu"]], "splits": {"0": "III", "2": "II"}}
REPEATABLE = [
    {"sync": EXACT, "pipeline": {"Nm": 3}},
    {"sync": EXACT | {"D": 0, "servers": 2}, "pipeline": {"Nm": 2}},
    {"sync": EXACT | {"D": 3, "mode": "ssp"}},
    {"sync": EXACT | {"mode": "ssp"}, "pipeline": {"Nm": 4}},
    {"sync": EXACT | {"mode": "wsp"}, "pipeline": {"schedule": "pipedream", "Nm": 2}},
    {"sync": {"mode": "bsp"}},
    {"sync": {"mode": "bsp", "servers": 2}},
    {"sync": {"mode": "bsp", "deterministic": True}, "pipeline": {"Nm": 3}},
    {"pipeline": {"schedule": "2bw"}},
    {"pipeline": {"schedule": "pipedream"}},
    {"pipeline": {"schedule": "zero-bubble"}},
]
TIMED = [
    {"sync": {"D": 2}},
    {"sync": {"D": 1, "pull": "lazy", "servers": 2}, "pipeline": {"Nm": 3}},
    {"sync": {"mode": "asp"}},
    {"sync": {"mode": "groups"}},
    {"sync": {"mode": "asp"}, "pipeline": {"schedule": "2bw"}},
    {"sync": {"mode": "ssp", "D": 2}, "pipeline": {"schedule": "pipedream"}},
]
LAYOUTS = [
    [worker(2), worker(3, slowdown=6)],
    [worker(4, cuts=[1, 2, 3], batch_size=7)],
    [worker(batch_size=3, slowdown=4), worker(2, count=2, batch_size=2)],
    [SPLIT, worker(2, slowdown=3)],
]


def assert_same_bits(run, whole):
    assert {n: w.tobytes() for n, w in run.weights.items()} == {
        n: w.tobytes() for n, w in whole.weights.items()
    }
    untimed = [[row | {"seconds": ""} for row in each.metrics] for each in (run, whole)]
    assert untimed[0] == untimed[1]


@pytest.mark.parametrize(("order", "method"), list(enumerate(REPEATABLE)))
def test_a_repeatable_run_ends_with_the_uninterrupted_runs_bits(order, method):
    # The steps between checkpoints, and how many checkpoints each crash leaves.
    every, crashes = [(3, [2, 3]), (1, [7]), (5, [0, 1]), (2, [3]), (7, [1])][order % 5]
    clips = method.get("pipeline", {}).get("schedule") != "pipedream"
    optimizer = ADAM if clips else {"momentum": 0.5}
    tables = method | {"optimizer": optimizer, "data": {"shuffle": True}, "train": {"steps": 17}}
    with scratch() as folder, scratch() as other:
        whole = simulated(other, LAYOUTS[0], **tables)
        tables["checkpoint"] = {"every_steps": every, "keep": 99}
        run = simulated(folder, LAYOUTS[0], order, **tables)
        assert_same_bits(run, whole)
        for kept in crashes:
            crash(run, kept)
            simulated(folder, LAYOUTS[0], order + 1, resume=True, **tables)
            assert_same_bits(run, whole)
        assert run.failures() == {}


@pytest.mark.parametrize("first", [[worker(4, count=2)], [SPLIT, worker(3)]])
@pytest.mark.parametrize("then", [[worker(2, count=2)], [worker(), SPLIT]])
@pytest.mark.reports
def test_other_stages_and_servers_go_on_as_if_never_stopped(tmp_path, first, then):
    tables = {
        "pipeline": {"Nm": 3},
        "optimizer": {"momentum": 0.8},
        "checkpoint": {"every_steps": 6},
    }
    simulated(tmp_path, first, sync=EXACT, train={"steps": 11}, **tables)
    tables |= {"sync": EXACT | {"servers": 3}, "train": {"steps": 25}}
    run = simulated(tmp_path, then, resume=True, **tables)
    sees = reference.least_seen(3, 3, 1, workers=2)
    assert_close(run.weights, reference.stale_sgd(START, X, Y, [4, 4], 25, sees, 0.05, 0.8))
    assert run.summary["resumed_from"] == 9
    assert run.failures() == {}
    page = render(run.folder, job_file.load(run.folder / "job.toml"), run.summary)
    assert "worker 1 stage 2" in page
    assert "server 2" in page


@pytest.mark.parametrize("servers", [(0, 2), (3, 0)])
def test_bsp_goes_on_with_another_number_of_workers_as_one_process_would(tmp_path, servers):
    tables = {"optimizer": {"momentum": 0.9}, "checkpoint": {"every_steps": 100}}
    layouts = [[worker(4, batch_size=6, count=2)], [worker(2, count=3)]]
    for layout, count, steps in zip(layouts, servers, (6, 15), strict=True):
        sync, train = {"mode": "bsp", "servers": count}, {"steps": steps}
        run = simulated(tmp_path, layout, resume=True, sync=sync, train=train, **tables)
    expected = reference.delayed_descent(START, X, Y, [12], 15, lambda *_: 1, 0.05, 0.9)
    assert_close(run.weights, expected)
    assert len(run.attempts) == 2


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.sampled_from(TIMED * 2 + REPEATABLE), st.sampled_from(LAYOUTS)),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from([{"every_steps": 3}, {"every_minutes": 1e-3}]),
    st.integers(0, 999),
)
def test_any_change_of_layout_uses_every_sample_once_an_epoch(attempts, cadence, order):
    tables = {
        "checkpoint": cadence | {"keep": 99},
        "train": {"steps": None, "epochs": 3},
        "data": {"shuffle": True},
        "optimizer": {"momentum": 0.5, "lr_schedule": "linear"},
    }
    with scratch() as folder, pytest.MonkeyPatch.context() as patch:
        for number, (method, layout) in enumerate([attempts[0], *attempts]):
            if number:
                crash(run, number + order % 3)  # noqa: F821
            run = simulated(folder, layout, order, resume=True, **tables, **method)

        used, batch = Counter(), DataSplit.batch

        def count(split, rows, minibatch=0):
            used.update(rows.tolist() if minibatch else ())
            return batch(split, rows, minibatch)

        patch.setattr(DataSplit, "batch", count)
        assert run.failures() == {}  # The replay reads the samples that made these weights.
        assert used == dict.fromkeys(range(len(X)), 3)
        assert run.summary["samples"] == int(run.metrics[-1]["samples"]) == 3 * len(X)
        assert [int(row["round"]) for row in run.metrics] == [*range(1, len(run.metrics) + 1)]
        assert run.metrics[-1]["test_accuracy"]


@pytest.mark.parametrize(
    "model",
    [
        {"name": "vgg", "depth": 11, "width": 2, "batch_norm": True, "dtype": "float16"},
        {"name": None, "torch": "frozen:build"},
    ],
)
def test_buffers_dropout_and_the_loss_scale_go_on(tmp_path, monkeypatch, model):
    monkeypatch.setattr("hetps._model.memory.loss_scaling.GROWTH_INTERVAL", 1)
    images = np.random.default_rng(0).normal(size=(20, 1, 32, 32)) * 1e3
    np.savez(tmp_path / "images.npz", x=images, y=np.arange(20) % 3)
    (tmp_path / "frozen.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    first = nn.Linear(1024, 6).requires_grad_(False)\n"
        "    layers = nn.BatchNorm1d(6, affine=False), nn.Dropout(), nn.Linear(6, 3)\n"
        "    return nn.Sequential(nn.Flatten(), first, *layers)\n"
    )
    tables = {
        "model": {"sizes": None, "init": None} | model,
        "data": {"train": "images.npz", "test": None},
        "sync": EXACT,
        "train": {"steps": 8, "batch_size": 5},
        "checkpoint": {"every_steps": 2, "keep": 9},
    }
    run = simulated(tmp_path, [worker(2, count=2)], **tables)
    whole = type(run)(shutil.copytree(run.folder, tmp_path / "whole"))
    crash(run, 3)
    simulated(tmp_path, [worker(2, count=2)], resume=True, **tables)
    assert_same_bits(run, whole)
    assert run.summary.get("overflows") == whole.summary.get("overflows") != [0, 0]
    assert run.failures() == {}


def test_the_audit_notices_a_checkpoint_that_lost_something(tmp_path, monkeypatch):
    tables = {"sync": EXACT, "checkpoint": {"every_steps": 4}, "optimizer": {"momentum": 0.5}}
    monkeypatch.setattr(Replica, "past", lambda replica: {})
    crash(simulated(tmp_path, **tables), 1)
    assert "global staleness" in simulated(tmp_path, resume=True, **tables).failures()

    monkeypatch.undo()
    shutil.rmtree(tmp_path / "run")
    with monkeypatch.context() as faulty:  # The replay uses it too.
        faulty.setattr(LocalStateDict, "add_optimizer", lambda *given: None)
        crash(simulated(tmp_path, **tables), 1)
    assert [*simulated(tmp_path, resume=True, **tables).failures()] == ["replay"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"sizes": [5, 8, 6, 3], "init": None}}, r"shape of 0.weight was \(7, 5\)"),
        ({"train": {"seed": 1}}, "train.seed was 0, and is now 1"),
        ({"optimizer": {"name": "adam"}}, "optimizer.name was sgd"),
        ({"train": {"steps": 8}}, "done 12 minibatches.*raise train.steps"),
    ],
)
def test_a_job_that_cannot_go_on_is_refused_and_nothing_changes(tmp_path, change, message):
    run = simulated(tmp_path, checkpoint={"every_steps": 4})
    before = run.contents()
    with pytest.raises(InputError, match=message):
        simulated(tmp_path, resume=True, **change)
    assert run.contents() == before


def test_a_finished_run_is_left_as_it_is(tmp_path):
    before = simulated(tmp_path).contents()
    assert simulated(tmp_path, resume=True).contents() == before
    with pytest.raises(InputError, match="has ended, and no checkpoint"):
        simulated(tmp_path, resume=True, train={"steps": 20})
