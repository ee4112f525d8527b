"""Channels on the simulated network."""

import numpy as np
import pytest

from hetps import PeerTimeoutError
from hetps._comm.transport.base import USER
from hetps._comm.transport.channel import Channel, share
from hetps._comm.transport.simulated import Network, Simulation


@pytest.mark.parametrize("length", [0, 490, 500, 510, 100_000])
def test_a_header_may_have_any_length(length):
    texts = Simulation(Network("ab")).run(
        lambda transport: share(transport, "ab"[transport.rank] * length, str)
    )
    assert texts == [["a" * length, "b" * length]] * 2


def test_a_deadlock_says_who_waits_for_whom():
    with pytest.raises(PeerTimeoutError, match="rank 0 waits for rank 1, rank 1 waits for rank 0"):
        Simulation(Network("ab")).run(lambda t: Channel(t, 1 - t.rank, USER).receive())


def test_the_simulated_network_punishes_a_buffer_that_is_reused_too_early():
    async def program(transport):
        buffer = np.ones(1)
        if transport.rank:
            await transport.receive(buffer, 0, tag=1)
        else:
            transport.send(buffer, 1, tag=1)
            buffer[0] = 7
        return buffer[0]

    assert Simulation(Network("ab")).run(program)[1] == 7
