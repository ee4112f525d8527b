"""Counts, scans, Python numbers and mpi4py's ops, against what MPI itself makes of them."""

import numpy as np
import pytest
from mpi4py import MPI

import hetps

from arrays import assert_same

WORLD = MPI.COMM_WORLD
OPS = [MPI.SUM, MPI.PROD, MPI.MIN, MPI.MAX, MPI.BAND, MPI.BOR, MPI.BXOR, MPI.LAND, MPI.LOR]


def numbers(length):
    return np.random.default_rng(WORLD.rank).integers(-3, 4, length)


@pytest.mark.parametrize("length", [5, 20_003])
def test_scans_and_all_reduce_take_mpis_ops_and_give_its_results(comm, length):
    x, theirs = numbers(length), np.empty(length, np.int64)
    for op in OPS:
        WORLD.Allreduce(x, theirs, op)
        assert_same(comm.all_reduce(x, op), theirs)
        if op not in (MPI.LAND, MPI.LOR):  # MPI leaves a lone input as it is, and not as 0 or 1.
            WORLD.Scan(x, theirs, op)
            assert_same(comm.scan(x, op), theirs)
            WORLD.Exscan(x, theirs, op)
            assert_same(comm.exscan(x, op), theirs if comm.rank else None)


@pytest.mark.parametrize("scale", [1, 40_000])
def test_counts_cut_as_mpis_do(comm, scale):
    counts = [scale * (3 * rank % 4) for rank in range(comm.size)]
    x, theirs, root = numbers(sum(counts)), np.empty(counts[comm.rank], np.int64), comm.size - 1
    WORLD.Reduce_scatter(x, theirs, counts)
    assert_same(comm.reduce_scatter(x, counts=counts), theirs)
    WORLD.Scatterv((x, counts), theirs, root)
    given = (x, counts) if comm.rank == root else (None, None)
    assert_same(comm.scatter(given[0], root, counts=given[1]), theirs)

    sent = [scale * ((comm.rank + 2 * rank) % 3) for rank in range(comm.size)]
    x, received = numbers(sum(sent)), WORLD.alltoall(sent)
    WORLD.Alltoallv((x, sent), (theirs := np.empty(sum(received), np.int64), received))
    assert_same(comm.all_to_all(x, counts=np.array(sent)), theirs)


@pytest.mark.parametrize("name", ["scatter", "reduce_scatter", "all_to_all"])
def test_bad_counts_are_refused_on_every_rank(comm, name):
    x, ones = np.ones(comm.size), [1] * comm.size
    for counts in ([comm.size], [2, *ones[1:]], [-1, 3, *ones[2:]], [1.0] * comm.size, 3):
        with pytest.raises(hetps.HetpsError, match="counts"):
            getattr(comm, name)(x, counts=counts)
    comm.barrier()


def test_ranks_with_other_counts_are_told_so(comm):
    counts = np.roll([2] + [0] * (comm.size - 1), int(comm.rank == 1))
    with pytest.raises(hetps.MismatchError, match="counts"):
        comm.reduce_scatter(np.ones(2), counts=counts)


@pytest.mark.parametrize("kind", [int, float, complex])
def test_python_numbers_come_back_as_they_do_from_mpi4py(comm, kind):
    mine = kind(comm.rank + 2)
    for _ in range(2):  # The second call may take the C extension's shortcut.
        ours = [comm.all_reduce(mine), comm.scan(mine, "prod"), comm.exscan(mine)]
        ours += [comm.reduce(mine, root=1), comm.broadcast(mine if comm.rank == 1 else None, 1)]
        theirs = [WORLD.allreduce(mine), WORLD.scan(mine, MPI.PROD), WORLD.exscan(mine)]
        theirs += [WORLD.reduce(mine, root=1), WORLD.bcast(mine, 1)]
        assert [(type(each), each) for each in ours] == [(type(each), each) for each in theirs]


def test_truth_values_are_counted_and_integers_never_wrap_round(comm):
    assert comm.all_reduce(True) == comm.size
    assert comm.all_reduce(comm.rank == 1, "lor") is True
    assert comm.all_reduce(float(comm.rank), "avg") == (comm.size - 1) / 2
    with pytest.raises(hetps.HetpsError):
        comm.all_reduce(2**62)
    comm.barrier()


def test_split_orders_by_key_as_mpi_does(comm):
    color, key = comm.rank == 2, -(comm.rank % 2)
    theirs = WORLD.Split(color, key)
    with comm.split(color, key) as ours:
        assert ours.all_gather(np.array([comm.rank])).tolist() == theirs.allgather(comm.rank)
    theirs.Free()


def test_a_wait_that_times_out_names_the_late_rank_and_may_be_repeated(comm):
    x = np.ones(9)
    comm.nonblocking.all_reduce(x).wait()
    if comm.rank != 1:
        handle = comm.nonblocking.all_reduce(x)
        with pytest.raises(hetps.PeerTimeoutError, match=r"waited 0.6 s for .*rank 1 on"):
            handle.wait(timeout=0.6)
    comm.send(0, 1)
    if comm.rank == 1:
        for _ in range(comm.size):
            comm.recv(None)
        handle = comm.nonblocking.all_reduce(x)
    assert_same(handle.wait(), comm.size * x)
