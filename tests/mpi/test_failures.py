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


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (("broadcast", np.ones(4), 0), ("broadcast", np.ones(4), 1), "root=1"),
        (("broadcast", np.ones(4)), ("broadcast", np.ones(5)), r"\(5,\)"),
        (("scatter", None, 1), ("scatter", None, 1), "not NoneType"),
        (("gather", np.ones((4, 2))), ("gather", np.ones((5, 3))), r"\(5, 3\)"),
        (("all_gather", np.ones(4)), ("all_gather", np.ones(4, "f4")), "float32"),
        (("all_gather", np.ones(4)), ("gather", np.ones(4)), "1: gather"),
        (("all_gather", np.ones(4)), ("all_gather", np.ones(())), "has no axis 0"),
        (("reduce", np.ones(4)), ("reduce", np.ones(4), "sum", 99), "no rank 99"),
        (("reduce_scatter", np.ones(10**5)), ("reduce_scatter", np.ones(9)), r"\(9,\)"),
        (("all_to_all", np.ones((4, 4))), ("all_to_all", np.ones((4, 4)), 1), "split_axis=1"),
        (("all_reduce_many", [np.ones(2)] * 99), ("all_reduce_many", [np.ones(3)]), r"\(3,\)"),
        (("barrier",), ("split", 0), "split"),
        (("barrier",), ("close",), "close"),
    ],
)
def test_every_call_notices_a_rank_that_disagrees(comm, usual, odd, message):
    name, *arguments = odd if comm.rank == 1 else usual
    with pytest.raises(hetps.MismatchError, match=message):
        getattr(comm, name)(*arguments)
    comm.barrier()


@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "all_reduce_many", "barrier"])
def test_blocking_and_nonblocking_calls_do_not_match(comm, name):
    arguments = {"barrier": [], "all_reduce_many": [[np.ones(4)]]}.get(name, [np.ones(4)])

    def call():
        if comm.rank == 1:
            return getattr(comm.nonblocking, name)(*arguments).wait()
        return getattr(comm, name)(*arguments)

    with pytest.raises(hetps.MismatchError, match=rf"{name}.*\n  rank 1: a non-blocking call"):
        call()
    comm.barrier()


def test_one_ranks_wrong_out_is_reported_everywhere_and_nothing_is_written(comm):
    out = np.zeros(comm.size + (comm.rank == 1))
    with pytest.raises(hetps.HetpsError, match="on rank 1, out is"):
        comm.all_gather(np.ones(1), out=out)
    assert not out.any()


def test_dropped_communicators_are_given_back_to_mpi():
    for _ in range(2100):  # MPICH has about 2,000.
        comm = hetps.Communicator(MPI.COMM_SELF)
    assert comm.size == 1


@pytest.mark.parametrize("call", ["all_reduce", "barrier", "recv"])
def test_a_timeout_names_the_absent_rank_its_host_and_the_call(make_comm, call):
    comm = make_comm()
    comm.all_reduce(np.ones(9))
    comm._dispatcher.transport.timeout = 0.5
    arguments = {"all_reduce": [np.ones(9)], "barrier": [], "recv": [1]}[call]
    MPI.COMM_WORLD.Barrier()
    if comm.rank != 1:
        host = "host1" if "messages" in repr(comm) else socket.gethostname()
        expected = rf"in {call}, rank \d waited 0.5 s for rank 1 on {host}\. "
        with pytest.raises(hetps.PeerTimeoutError, match=expected):
            getattr(comm, call)(*arguments)
        with pytest.raises(hetps.HetpsError, match="cannot be used"):
            comm.all_reduce(np.ones(9))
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
