"""What a communicator or a parameter server holds is freed, whether it is closed or dropped."""

import gc
import threading
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import hetps

WORLD = MPI.COMM_WORLD


@pytest.fixture(autouse=True)
def without_the_garbage_collector():
    gc.collect()
    hetps.init().split(None)  # Frees what earlier tests have dropped.
    gc.disable()
    yield
    gc.enable()


def mappings():
    return Path("/proc/self/maps").read_text().count("memfd:hetps")


def test_with_frees_a_communicator_after_its_nonblocking_calls(comm):
    before, threads = mappings(), set(threading.enumerate())
    with comm.split(0) as part:
        handle, of_mpi = part.nonblocking.all_reduce(np.ones(3)), part._dispatcher.transport.comm
        (thread,) = set(threading.enumerate()) - threads
    thread.join(30)
    assert not thread.is_alive()
    assert handle.wait().tolist() == [comm.size] * 3
    assert (of_mpi, mappings()) == (MPI.COMM_NULL, before)
    for call in (
        part.barrier,
        lambda: part.all_reduce(np.ones(3)),
        lambda: part.nonblocking.barrier().wait(),
        lambda: part.send(np.ones(3), 0),
        lambda: part.recv(0),
    ):
        with pytest.raises(hetps.HetpsError, match="was closed"):
            call()
    part.close()


def test_a_communicator_is_freed_once_every_rank_has_dropped_it(comm):
    before, part = mappings(), comm.split(0)
    of_mpi = part._dispatcher.transport.comm
    if comm.rank == 0:
        part.send(np.arange(500_000), 1)
    if comm.rank != 1:
        del part
        assert mappings() <= before + 1  # Its queues may still hold messages.
    comm.split(None)
    assert of_mpi != MPI.COMM_NULL
    if comm.rank == 1:
        assert (part.recv(0) == np.arange(500_000)).all()
        del part
    comm.split(None)
    assert (of_mpi, mappings()) == (MPI.COMM_NULL, before)


@pytest.mark.parametrize("closes", [True, False])
def test_a_message_that_nobody_received_reaches_no_later_communicator(comm, closes):
    for round_ in range(4):
        part = comm.split(0)
        for length in (1, 1, 100_000):
            part.send(np.full(length, round_), (comm.rank + 1) % comm.size)
        assert part.recv((comm.rank - 1) % comm.size).tolist() == [round_]
        if closes:
            part.close()


def test_a_communicator_that_timed_out_is_freed_too(make_comm, comm):
    part = make_comm()
    of_mpi, part._dispatcher.transport.timeout = part._dispatcher.transport.comm, 0.05
    if comm.rank == 0:
        with pytest.raises(hetps.PeerTimeoutError):
            part.all_reduce(np.ones(500))
        part.close()
    del part
    gc.collect()  # The traceback refers to it.
    comm.split(None)
    assert of_mpi == MPI.COMM_NULL


def test_an_exception_leaves_a_with_block_without_the_other_ranks(comm):
    part = comm.split(0)
    if comm.rank == 0:
        with pytest.raises(ZeroDivisionError), part:
            raise ZeroDivisionError
    assert comm.all_reduce(np.ones(1)) == comm.size


def test_init_replaces_a_communicator_that_was_closed():
    with hetps.init() as first:
        pass
    assert hetps.init() is not first
    assert hetps.init().all_reduce(np.ones(1)) == WORLD.size


def test_closed_parameter_servers_keep_no_arrays():
    params, kept = {"w": np.ones(250_000, np.float32)}, []
    hetps.init()
    before = mappings()
    tracemalloc.start()
    for _ in range(4):
        kept.append(ps := hetps.ParameterServer(params))
        if ps.worker is None:
            ps.serve()
        else:
            ps.push(ps.pull())
            ps.close()
    arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
    held = tracemalloc.take_snapshot().filter_traces([arrays]).traces
    tracemalloc.stop()
    assert sum(trace.size for trace in held) < params["w"].nbytes
    assert mappings() == before


def test_a_parameter_server_that_was_never_closed_is_freed_too():
    ps = hetps.ParameterServer({"w": np.ones(9)})
    of_mpi, alive = ps._dispatcher.transport.comm, weakref.ref(ps)
    del ps
    assert alive() is None
    hetps.init().split(None)
    assert of_mpi == MPI.COMM_NULL
