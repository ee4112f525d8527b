"""The C extension, against the Python executor that is its reference."""

import ctypes
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI

import hetps
from hetps._comm.algorithms import registry
from hetps._comm.algorithms.collective import COLLECTIVES
from hetps._comm.backends import plans

from arrays import FLOATS, assert_same, call, examples

WORLD = MPI.COMM_WORLD
NATIVE = pytest.importorskip("hetps._comm._native")


@pytest.mark.skipif("asan" not in os.getenv("LD_PRELOAD", ""), reason="for `make test-sanitized`")
def test_the_sanitized_build_is_the_one_that_runs():
    assert b"__asan_init" in Path(NATIVE.__file__).read_bytes()


@pytest.fixture(scope="module", params=[1, 2], ids=["one host", "two hosts"])
def hosts(request):
    return request.param


@pytest.fixture(scope="module")
def in_c_and_python(connect, hosts):
    pair = connect(hosts=hosts), connect(hosts=hosts, HETPS_EXTENSION="0")
    assert ["C extension" in repr(comm) for comm in pair] == [True, False]
    for comm in pair:
        comm._dispatcher.group.plans.slice_bytes = 1000
    return pair


@pytest.mark.parametrize("name", COLLECTIVES)
@examples(15, WORLD.size)
@given(data=st.data())
def test_c_and_python_give_the_same_bits(in_c_and_python, name, data):
    kind = COLLECTIVES[name]
    algorithm = data.draw(st.sampled_from([n for n in registry.names(kind) if n != "mpi"]))
    op = data.draw(st.sampled_from(["sum", "prod", "mean", "max"]))
    dtype, root = data.draw(st.sampled_from(FLOATS[:4])), data.draw(st.integers(0, WORLD.size - 1))
    length = data.draw(st.sampled_from([1, 249, 251, 1003, 4001, 20_011]))
    in_place = name in ("all_reduce", "broadcast", "scan") and data.draw(st.booleans())
    results = []
    for comm in in_c_and_python:
        x = np.random.default_rng(comm.rank).normal(size=length).astype(dtype)
        out = call(comm, name, x, op, root, algorithm=algorithm, out=x if in_place else None)
        results.append(None if out is None else out.tobytes())
    assert results[0] == results[1]


def test_with_the_extension_no_plan_runs_in_python(in_c_and_python, monkeypatch):
    ran, execute = [], plans.execute
    monkeypatch.setattr(plans, "execute", lambda *given: ran.append(True) or execute(*given))
    for comm, expected in zip(in_c_and_python, ([], [True]), strict=True):
        comm.all_reduce(np.ones(5000), algorithm="ring")
        assert ran == expected


def test_ranks_with_and_without_the_extension_work_together(connect, hosts):
    comm = connect(hosts=hosts, HETPS_EXTENSION=str(WORLD.rank % 2))
    for length in (3, 300_000):
        assert_same(comm.all_reduce(np.ones(length)), np.full(length, float(comm.size)))
        sent = comm.sendrecv(np.ones(length), (comm.rank + 1) % comm.size, None)[0]
        assert_same(sent, np.ones(length))


def test_a_nonblocking_call_finishes_while_the_caller_holds_the_gil(connect, hosts):
    comm, x, out = connect(hosts=hosts), np.ones(300_000), np.zeros(300_000)
    for _ in range(2):  # Python prepares a call, and measures the links, the first time.
        comm.nonblocking.all_reduce(x, out=out).wait()
    out.fill(0)
    values, interval = out.data, sys.getswitchinterval()
    sys.setswitchinterval(1000)
    handle, deadline = comm.nonblocking.all_reduce(x, out=out), time.monotonic() + 30
    while not (values[0] and values[-1]) and time.monotonic() < deadline:
        ctypes.pythonapi.usleep(1000)  # Functions of this library are called with the GIL.
    finished = bool(values[0] and values[-1])
    sys.setswitchinterval(interval)
    assert finished
    assert_same(handle.wait(), comm.size * x)


def test_a_mismatch_in_the_background_is_reported_and_later_calls_go_on(connect, hosts):
    comm, short, long = connect(hosts=hosts), np.ones(5), np.ones(300_000)
    for x in (short, long, long):
        comm.nonblocking.all_reduce(x).wait()
    arrays = (long, long if comm.rank == 1 else short, short)
    before, odd, after = (comm.nonblocking.all_reduce(x) for x in arrays)
    assert_same(before.wait(), comm.size * long)
    with pytest.raises(hetps.MismatchError, match=r"rank 1: .*\(300000,\)"):
        odd.wait()
    assert_same(after.wait(), comm.size * short)


@pytest.mark.parametrize("single_copy", ["1", "0"])
def test_a_full_queue_loses_nothing_and_keeps_the_order(connect, single_copy):
    comm = connect(HETPS_SINGLE_COPY=single_copy)
    lengths = np.random.default_rng(0).choice([1, 100, 3000, 9000, 70_000], 300)
    for number, length in enumerate(lengths):
        comm.send(np.full(length, number), (comm.rank + 1) % comm.size)
    comm.barrier()
    for number, length in enumerate(lengths):
        assert_same(comm.recv((comm.rank - 1) % comm.size), np.full(length, number))
    comm.close()
