"""The order of a ring of GPUs."""

from hetps._comm.algorithms.built_in import ring_all_gather
from hetps._comm.algorithms.collective import Team
from hetps._comm.backends.gpu import nvlink


def test_a_ring_follows_nvlink():
    # Two fully linked groups of four, with a link from each GPU to its counterpart in the other.
    def linked(a, b):
        return a // 4 == b // 4 or a % 4 == b % 4

    assert not linked(3, 4)
    order = tuple(nvlink.ring_order(range(8), linked))
    assert sorted(order) == list(range(8))
    for rank in range(8):
        plan = ring_all_gather(Team(rank, 8, 0, (0,) * 8, order))
        assert all(linked(rank, step.peer) for step in plan.steps)
    assert nvlink.ring_order(range(16), lambda a, b: False) == list(range(16))
