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
