"""How the handshake grows with the number of ranks, on a simulated network."""

import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from hetps._comm.backends.handshake import MessageHandshake
from hetps._comm.call import Call, agree_on
from hetps._comm.group import ProcessGroup
from hetps._comm.operands import form_of
from hetps._comm.transport.loop import run_blocking
from hetps._comm.transport.simulated import Network, Simulation


def prepared(transport, x):
    """What a communicator makes on one rank, up to its first all-reduce."""
    group = ProcessGroup(transport)
    group.handshake = MessageHandshake(transport, group.team)
    task = agree_on(Call("all_reduce", "sum", x=form_of(x)), group.team).task
    assert group._by_rule(task) == "direct"
    return group, task


def small_all_reduce(hosts, odd_rank=None):
    """Each rank's result, or None if it saw a mismatch; and the messages that each sent."""
    simulation, sent = Simulation(Network(hosts, noise=1)), Counter()
    post = simulation.post

    def counted(buffer, route, sending):
        sent[route[0]] += sending
        return post(buffer, route, sending)

    async def program(transport):
        x, out = np.array([transport.rank]), np.array([-1])
        (group, task), digest = prepared(transport, x), 7 + (transport.rank == odd_rank)
        agreed = await run_blocking(lambda: group.handshake.direct(digest, task, x, out))
        assert agreed or out == -1
        return int(out[0]) if agreed else None

    simulation.post = counted
    return simulation.run(program), sent


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "per_host"), [(1024, 1), (256, 8), (100, 7)])
def test_a_small_all_reduce_sends_at_most_2_log_n_messages_from_any_rank(ranks, per_host):
    results, sent = small_all_reduce([str(rank // per_host) for rank in range(ranks)])
    assert results == [sum(range(ranks))] * ranks
    assert 0 < max(sent.values()) <= 2 * math.log2(ranks)


@pytest.mark.parametrize("odd_rank", range(11))
def test_every_rank_learns_of_one_that_disagrees(odd_rank):
    assert small_all_reduce("aabcccdeeff", odd_rank)[0] == [None] * 11


def test_the_memory_of_a_rank_grows_no_faster_than_the_ranks():
    def held(ranks):
        transport = Simulation(Network([*map(str, range(ranks))])).ranks[0]
        tracemalloc.start()
        try:
            group, task = prepared(transport, np.ones(1))
            group.plans.prepare("ring", task)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few, more, many = map(held, (256, 1024, 4096))
    # Differences, since the part that is the same for any number would hide a square.
    assert 0 < many - more <= 4 * (more - few)
