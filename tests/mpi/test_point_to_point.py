import ml_dtypes
import numpy as np
import pytest

import hetps


@pytest.fixture
def ring(comm):
    return (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


def messages(rank):
    return [
        np.arange(3_000_000, dtype=np.float32) + rank,
        np.arange(12).reshape(3, 4).T * rank,
        np.empty((0, 2), bool),
        np.array(rank, ml_dtypes.bfloat16),
    ]


def test_sends_return_at_once_copy_their_input_and_arrive_in_order(comm, ring):
    left, right = ring
    for x in messages(comm.rank):
        comm.send(x, right)
        x[...] = 0
    for expected in messages(left):
        received = comm.recv(left)
        assert (received.shape, received.dtype) == (expected.shape, expected.dtype)
        assert (received == expected).all()


def test_a_send_keeps_moving_while_its_rank_waits_in_a_collective(comm):
    if comm.rank == 0:
        comm.send(np.ones(3_000_000), 1)
    total = comm.recv(0).sum() if comm.rank == 1 else 0.0
    assert comm.all_reduce(np.array([total])) == 3_000_000


def test_recv_fills_out_and_keeps_what_does_not_fit(comm, ring):
    left, right = ring
    for _ in range(3):
        comm.send(np.arange(4.0), right)
    whole = np.zeros(12)
    comm.recv(left, out=whole[:4])
    comm.recv(left, out=whole[4::2])
    assert whole.tolist() == [0, 1, 2, 3, 0, 0, 1, 0, 2, 0, 3, 0]
    with pytest.raises(hetps.HetpsError, match="shape") as caught:
        comm.recv(left, out=whole)
    assert caught.value.received.tolist() == [0, 1, 2, 3]


def test_a_tensor_arrives_as_a_tensor(comm):
    torch = pytest.importorskip("torch")
    comm.send(torch.ones(3, dtype=torch.bfloat16), comm.rank)
    assert torch.equal(comm.recv(comm.rank), torch.ones(3, dtype=torch.bfloat16))


def test_an_unknown_rank_is_refused(comm):
    with pytest.raises(hetps.HetpsError, match="no rank -1"):
        comm.recv(-1)


def test_nobody_leaves_a_barrier_before_all_have_come(comm, shared_folder):
    for round_ in range(20):
        (shared_folder / f"{round_}-{comm.rank}").touch()
        comm.barrier()
        assert len(list(shared_folder.glob(f"{round_}-*"))) == comm.size


def test_tags_are_received_in_any_order_and_each_in_its_own(comm, ring):
    left, right = ring
    for number, tag in enumerate([7, 2**40, 7, 0, 2**40]):
        comm.send(np.full(1 + 50_000 * (number % 2), number), right, tag)
    assert [comm.recv(left, tag=tag)[-1] for tag in [0, 2**40, 7, 2**40, 7]] == [3, 1, 0, 4, 2]
    with pytest.raises(hetps.HetpsError, match="a tag must be"):
        comm.send(1, right, -1)


def test_any_source_tells_who_sent(comm):
    for length in (1, 70_000):
        comm.send(np.full(length, comm.rank), 0, tag=3)
    if comm.rank == 0:
        received = [comm.recv(None, tag=3) for _ in range(2 * comm.size)]
        for rank in range(comm.size):
            own = [(len(x), x[-1]) for x, source in received if source == rank]
            assert own == [(1, rank), (70_000, rank)]
    comm.barrier()


def test_nonblocking_receives_match_in_the_order_of_their_calls(comm, ring):
    (left, right), out = ring, np.zeros(70_000)
    first, second = comm.nonblocking.recv(left, out), comm.nonblocking.recv(None)
    assert not first.done()
    with pytest.raises(hetps.PeerTimeoutError, match=f"in recv, .* rank {left} on"):
        first.wait(timeout=0.01)
    comm.barrier()
    for message in (np.ones(70_000), 2.5, True):
        comm.send(message, right)
    assert comm.recv(left) is True
    assert second.wait() == (2.5, left)
    assert first.wait() is out
    assert out.all()


@pytest.mark.parametrize("length", [3, 20_000, 1_500_000])
def test_sendrecv_shifts_round_a_ring_even_in_place(comm, ring, length):
    (left, right), x = ring, np.arange(length) + comm.rank
    assert (comm.sendrecv(x, right, left) == np.arange(length) + left).all()
    assert comm.sendrecv(x, left, right, out=x, tag=5) is x
    assert (x == np.arange(length) + right).all()
