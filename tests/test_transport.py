"""Channels and plans on the simulated network."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetps import PeerTimeoutError
from hetps._collectives.algorithms import ring_all_reduce
from hetps._collectives.executor import execute
from hetps._transport.base import Topic
from hetps._transport.channel import Channel, share
from hetps._transport.simulated import Hardware, Simulation


@given(
    st.integers(1, 7), st.integers(0, 200), st.integers(8, 200), st.booleans(), st.integers(0, 999)
)
def test_the_ring_equals_numpy_in_any_order_of_messages(ranks, size, chunk_bytes, in_place, order):
    inputs = np.random.default_rng(order).integers(-99, 99, (ranks, size))

    async def program(transport):
        x = inputs[transport.rank].copy()
        out = x if in_place else np.empty_like(x)
        plan = ring_all_reduce(transport.rank, ranks)
        await execute(plan, transport, range(ranks), np.add, x, out, chunk_bytes=chunk_bytes)
        assert in_place or (x == inputs[transport.rank]).all()
        return out

    for out in Simulation(ranks, Hardware(disorder=2), order).run(program):
        assert (out == inputs.sum(axis=0)).all()


@pytest.mark.parametrize("length", [0, 490, 500, 510, 100_000])
def test_a_header_may_have_any_length(length):
    texts = Simulation(2).run(
        lambda transport: share(transport, "ab"[transport.rank] * length, str)
    )
    assert texts == [["a" * length, "b" * length]] * 2


def test_a_deadlock_says_who_waits_for_whom():
    with pytest.raises(PeerTimeoutError, match="rank 0 waits for rank 1, rank 1 waits for rank 0"):
        Simulation(2).run(lambda t: Channel(t, 1 - t.rank, Topic.USER).receive())


def test_the_simulated_network_punishes_a_buffer_that_is_reused_too_early():
    async def program(transport):
        buffer = np.ones(1)
        if transport.rank:
            await transport.receive(buffer, 0, tag=1)
        else:
            transport.send(buffer, 1, tag=1)
            buffer[0] = 7
        return buffer[0]

    assert Simulation(2).run(program)[1] == 7
