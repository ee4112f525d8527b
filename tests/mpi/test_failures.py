import socket

import numpy as np
import pytest
from mpi4py import MPI

import hetps


@pytest.mark.parametrize(
    ("odd_one", "message"),
    [
        ({"x": np.ones(998)}, r"shape \(998,\)"),
        ({"x": np.ones(10**6)}, r"shape \(1000000,\)"),
        ({"x": np.ones((10, 100))}, r"shape \(10, 100\)"),
        ({"x": np.ones(1000, np.int64)}, "int64"),
        ({"x": np.ones(1000, np.float16)}, "float16"),
        ({"x": np.ones(1000), "op": "max"}, "'max'"),
        ({"x": np.ones(1000), "algorithm": "ring"}, "'ring'"),
        ({"x": None}, "bad arguments"),
        (None, "barrier"),
    ],
)
def test_ranks_that_disagree_all_learn_how_and_can_go_on(comm, odd_one, message):
    out = np.full(1000, 7.0)

    def call():
        if comm.rank != 1:
            return comm.all_reduce(np.ones(1000), out=out)
        return comm.all_reduce(**odd_one) if odd_one else comm.barrier()

    with pytest.raises(hetps.MismatchError, match=rf"ranks? 0.*\(1000,\)\n  rank 1: .*{message}"):
        call()
    assert (out == 7).all()
    assert comm.all_reduce(np.ones(3)).tolist() == [comm.size] * 3


@pytest.mark.parametrize("call", ["all_reduce", "barrier", "recv"])
def test_a_timeout_names_the_absent_rank_its_host_and_the_call(make_comm, call):
    comm = make_comm()
    comm._transport.timeout = 0.5
    arguments = {"all_reduce": [np.ones(9)], "barrier": [], "recv": [1]}[call]
    MPI.COMM_WORLD.Barrier()
    if comm.rank != 1:
        expected = rf"in {call}, rank \d waited 0.5 s for .*rank 1 on {socket.gethostname()}"
        with pytest.raises(hetps.PeerTimeoutError, match=expected):
            getattr(comm, call)(*arguments)
        with pytest.raises(hetps.HetpsError, match="cannot be used"):
            comm.all_reduce(np.ones(9))
    elif call != "recv":
        # Takes the others' messages, so that MPI has nothing left to complain of at exit.
        MPI.COMM_WORLD.Barrier()
        getattr(comm, call)(*arguments)
        return
    if call != "recv":
        MPI.COMM_WORLD.Barrier()


def test_init_returns_one_communicator_and_checks_its_timeout():
    assert hetps.init() is hetps.init(timeout=100)
    with pytest.raises(hetps.HetpsError, match="timeout"):
        hetps.init(timeout=0)
    with pytest.raises(hetps.HetpsError, match="intracommunicator"):
        hetps.Communicator(MPI.COMM_NULL)


def test_a_communicator_may_hold_some_ranks_or_one():
    world = MPI.COMM_WORLD
    comm = hetps.Communicator(world.Split(world.rank == 0))
    for algorithm in ("auto", "ring"):
        total = comm.all_reduce(np.ones(5000), algorithm=algorithm)
        assert (total == (1 if world.rank == 0 else world.size - 1)).all()
