"""The algorithms, their checker, and the executor on the simulated network."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetps import HetpsError, Plan, Step, register_algorithm
from hetps._comm.algorithms import checker
from hetps._comm.algorithms.built_in import ALGORITHMS, ring_all_reduce, tree_broadcast
from hetps._comm.algorithms.collective import COLLECTIVES, Team
from hetps._comm.backends.executor import execute
from hetps._comm.call import Call, agree
from hetps._comm.operands import form_of
from hetps._comm.transport.simulated import Network, Simulation

from arrays import CASES, inputs, outcome

EVERY = [(name, algorithm) for name, named in ALGORITHMS.items() for algorithm in named]


@pytest.mark.parametrize(("name", "algorithm"), EVERY)
def test_every_plan_is_proved_for_1_to_33_ranks(name, algorithm):
    checker.prove(COLLECTIVES[name], ALGORITHMS[name][algorithm], range(1, 34))


@pytest.mark.parametrize(("name", "algorithm"), EVERY)
@settings(max_examples=25)
@given(
    hosts=st.lists(st.integers(0, 2), min_size=1, max_size=7).map(tuple),
    case=st.sampled_from(CASES),
    slice_bytes=st.integers(8, 200),
    order=st.integers(0, 999),
    data=st.data(),
)
def test_every_plan_equals_numpy_in_any_order_of_messages(
    name, algorithm, hosts, case, slice_bytes, order, data
):
    kind, (op, dtype), ranks = COLLECTIVES[name], case, len(hosts)
    root = data.draw(st.integers(0, ranks - 1)) if kind.rooted else 0
    lengths = [data.draw(st.integers(0, 90)) for _ in hosts]
    uneven = name in ("gather", "all_gather", "all_to_all")
    arrays = inputs(lengths if uneven else lengths[:1] * ranks, dtype)
    calls = [Call(name, op if kind.reduces else None, root, x=form_of(x)) for x in arrays]
    in_place = name in ("all_reduce", "reduce", "broadcast") and data.draw(st.booleans())

    async def program(transport):
        team = Team(transport.rank, ranks, root, hosts)
        x, expected = arrays[team.rank].copy(), outcome(name, arrays, team.rank, op, root)
        out = x[:0] if expected is None else x if in_place else np.empty_like(expected)
        plan, task = ALGORITHMS[name][algorithm](team), agree(calls, team).task
        await execute(plan, task, transport, x, out, slice_bytes=slice_bytes)
        assert expected is None or (out == expected).all()
        assert out is x or (x == arrays[team.rank]).all()

    Simulation(Network(hosts, noise=2), order).run(program)


@pytest.mark.parametrize("algorithm", ["ring", "two-level"])
def test_rings_follow_the_hosts_whatever_the_order_of_the_ranks(algorithm):
    hosts, sent = (0, 1, 2, 0, 1, 2), [0.0] * 3
    for rank in range(6):
        plan = ALGORITHMS["all_reduce"][algorithm](Team(rank, 6, 0, hosts))
        for step in plan.steps:
            if step.verb == "send" and hosts[step.peer] != hosts[rank]:
                sent[hosts[rank]] += len(step.chunks) / plan.chunks
    members = 6 if algorithm == "ring" else 3
    assert sent == pytest.approx([2 * (members - 1) / members] * 3)


def edited(change):
    def algorithm(team):
        plan = ring_all_reduce(team)
        return Plan(plan.chunks, change(list(plan.steps), team))

    return algorithm


def everyone_sums_in_its_own_order(team):
    others = [rank for rank in range(team.size) if rank != team.rank]
    return Plan(1, [Step(verb, 0, peer) for verb in ("send", "reduce") for peer in others])


def everyone_overwrites_what_it_is_sending(team):
    others = [rank for rank in range(team.size) if rank != team.rank]
    return Plan(1, [Step(verb, 0, peer) for verb in ("send", "receive") for peer in others])


@pytest.mark.parametrize(
    ("algorithm", "flaw"),
    [
        (edited(lambda steps, team: steps[:-2]), "ends without chunk"),
        (edited(lambda steps, team: steps[:-1]), "nobody receives"),
        (edited(lambda steps, team: steps[1:] + steps[:1]), "deadlocks: rank 0 waits"),
        (edited(lambda steps, team: steps[:2] + steps), "twice"),
        (edited(lambda steps, team: [Step(s.verb, team.rank, s.peer) for s in steps]), "meets"),
        (edited(lambda steps, team: [Step("send", 0, team.rank)]), "not another rank"),
        (edited(lambda steps, team: [Step(s.verb, 99, s.peer) for s in steps]), "distinct chunks"),
        (edited(lambda steps, team: [Step("sned", 0, 0)]), "verb"),
        (everyone_overwrites_what_it_is_sending, "deadlocks"),
        (everyone_sums_in_its_own_order, "bits will differ"),
        (lambda team: Plan(team.rank + 1, []), "same chunks"),
        (lambda team: [], "must return"),
    ],
)
def test_a_broken_plan_is_rejected_with_its_flaw(algorithm, flaw):
    with pytest.raises(HetpsError, match=flaw):
        register_algorithm("all_reduce", "broken", algorithm)


def test_a_plan_may_not_send_what_it_has_not_got():
    with pytest.raises(HetpsError, match="does not yet hold"):
        register_algorithm(
            "broadcast", "broken", lambda team: Plan(1, tree_broadcast(team).steps[::-1])
        )


@pytest.mark.parametrize(
    ("collective", "name", "message"),
    [
        ("allreduce", "a", "Did you mean 'all_reduce'"),
        ("reduce", "ring", "taken"),
        ("reduce", "A,b", "small letters"),
    ],
)
def test_a_bad_name_is_refused(collective, name, message):
    with pytest.raises(HetpsError, match=message):
        register_algorithm(collective, name, ring_all_reduce)
