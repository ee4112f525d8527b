"""The audit, on runs whose messages arrive in many orders."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetps._formats import trace
from hetps._pipeline.registry import SCHEDULES
from hetps._sync.controller import StalenessController
from hetps._sync.staleness import Staleness
from hetps._train import job_file
from hetps._train.folder import RunFolder
from hetps._train.simulate import prepare_simulation, simulate

from support import Run, noisy_cluster, scratch, worker, write_job


def audited_orders(seed, orders):
    """The audit's failures and the order of events, for several runs of one random job."""
    dice = random.Random(seed)
    mode = dice.choice(["wsp", "wsp", "ssp", "asp", "bsp", "groups"])
    sync = {"mode": mode, "D": dice.randrange(3)}
    if mode in ("wsp", "ssp"):
        sync |= {"servers": dice.randint(1, 2), "pull": dice.choice(["eager", "lazy"])}
    pipeline = {"schedule": dice.choice([*SCHEDULES]), "Nm": dice.randint(1, 2), "microbatches": 2}
    workers = [
        worker(dice.randint(1, 2), slowdown=dice.choice([1, 9])) for _ in range(dice.randint(2, 3))
    ]
    with scratch() as folder:
        job = write_job(folder, workers, sync=sync, pipeline=pipeline, train={"steps": 4})
        simulated_run = prepare_simulation(job_file.load(job), noisy_cluster(2), timing_only=True)
        for order in range(orders):
            simulate(simulated_run, RunFolder(folder / str(order)), seed=order)
            run = Run(folder / str(order))
            events = sorted((e for _, e in trace.read(run.folder)), key=lambda event: event.ts)
            yield run.failures(replay=False), tuple((event.pid, event.name) for event in events)


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(4))
@settings(max_examples=20)
@given(st.integers(0, 10**6))
def test_hundreds_of_orders_of_messages_pass_the_audit(batch, seed):
    failures, orders = zip(*audited_orders(4 * seed + batch, 6), strict=True)
    assert not any(failures)
    assert len(set(orders)) > 4


def test_such_orders_catch_a_controller_that_is_one_minibatch_too_lenient(monkeypatch):
    class Lenient(Staleness):
        def last_served_by(self, updates):
            return super().last_served_by(updates) + 1

    honest = StalenessController.__init__
    monkeypatch.setattr(
        StalenessController,
        "__init__",
        lambda controller, rule, *rest: honest(controller, Lenient(**vars(rule)), *rest),
    )
    found = (failures for seed in range(20) for failures, _ in audited_orders(seed, 2))
    assert any("global staleness" in failures for failures in found)
