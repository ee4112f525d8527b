"""The kernel between processes, and calls that are ordered by streams."""

import functools
import gc
import threading

import numpy as np
import pytest

import hetps
from hetps._comm.algorithms import registry
from hetps._comm.algorithms.collective import COLLECTIVES
from hetps._comm.backends.gpu import context, executor, set_up
from hetps._core.devices import to_host

import gpus
from arrays import call
from devices import WORLD, check, setting


@pytest.fixture
def launches(monkeypatch):
    """The programs that have been launched."""
    made, launch = [], executor.Executor.launch
    monkeypatch.setattr(
        executor.Executor, "launch", lambda *given: made.append(given[1]) or launch(*given)
    )
    return made


@pytest.mark.parametrize("path", ["kernel", "two-hosts"])
def test_every_algorithm_is_one_launch_with_the_bits_of_the_host(path, launches):
    with setting(path) as (comm, device):
        assert not comm._dispatcher.gpus.why_no_kernel
        random, has_neighbors = np.random.default_rng(comm.rank), comm._dispatcher.gpus.kernel
        for name, kind in COLLECTIVES.items():
            names = [n for n in registry.names(kind, built_in=True) if n != "mpi"]
            for algorithm in (n for n in names if path == "kernel" or "two-level" in n):
                for dtype in ("f4", "f2"):
                    x, before = random.normal(size=comm.size * 21 + 2).astype(dtype), len(launches)
                    result = call(comm, name, device.put(x), "mean", algorithm=algorithm)
                    check(result, call(comm, name, x, "mean", algorithm=algorithm), device)
                    expected = 1 if path == "kernel" else 2 * bool(has_neighbors)
                    assert len(launches) - before == expected


def test_ranks_that_swap_zeros_of_either_sign_get_the_same_one():
    with setting("kernel") as (comm, device):
        x = np.array([0.0, -0.0][:: 1 if comm.rank % 2 else -1], np.float32)
        for algorithm in ("direct", "doubling"):
            signs = np.signbit(to_host(comm.all_reduce(device.put(x), "min", algorithm=algorithm)))
            assert all((theirs == signs).all() for theirs in WORLD.allgather(signs))


def test_auto_takes_one_hop_for_a_short_array_and_the_ring_for_a_long_one():
    with setting("kernel") as (comm, device):
        for count in (10, 300_000):
            x = device.put(np.ones(count, np.float32))
            check(comm.all_reduce(x), np.full(count, comm.size, np.float32), device)
        chosen = [each.choice.algorithm for each in comm._dispatcher._remembered.values()]
        assert chosen[-2:] == ["direct", "ring"]


@pytest.mark.parametrize("path", ["kernel", "nccl", "ipc"])
def test_stream_ordered_calls_follow_each_other_across_streams(path):
    with setting(path) as (comm, device):
        x, other = device.put(np.ones(5000, np.float32)), device.side_stream()
        with comm.stream_ordered():
            for _ in range(3):
                comm.all_reduce(x, out=x)
                x += 1
            with other:
                pieces = comm.all_gather(device.put(np.full(3, comm.rank, np.int32)))
            (half,) = comm.all_reduce_many([x[::2]], "mean")
            waited = comm.nonblocking.all_reduce(x[:4]).wait()
        total = np.float32(sum(comm.size**power for power in range(3)) + comm.size**3)
        with device.side_stream():
            check(waited, np.full(4, total * comm.size), device)
        check(half, np.full(2500, total), device)
        with other:
            check(pieces, np.arange(comm.size, dtype=np.int32).repeat(3), device)


@gpus.needs_standin
@pytest.mark.parametrize("path", ["kernel", "nccl"])
def test_a_stream_ordered_call_returns_before_the_gpu_has_begun(path):
    with setting(path) as (comm, device):
        stream, is_free = device.cupy.cuda.get_current_stream(), []
        stream._work.append(lambda: bool(is_free))  # Earlier work that takes a long time.
        x = device.put(np.ones(999, np.float32))
        with comm.stream_ordered():
            for _ in range(3):
                comm.all_reduce(x, out=x)
            total = comm.all_reduce(x[::3])
        is_free.append(True)
        comm.barrier()
        assert not comm._dispatcher.gpus.stream._queued
        check(total, np.full(333, comm.size**4, np.float32), device)


def test_a_nonblocking_call_never_holds_up_another_communicators():
    with setting("kernel") as (comm, device):
        other, x = comm.split(0), device.put(np.ones(99, np.float32))
        other.all_reduce(x)
        stream = comm._dispatcher.gpus.stream
        with pytest.MonkeyPatch.context() as patch:
            queue, may_queue, has_queued = stream.queue, threading.Event(), threading.Event()
            patch.setattr(
                stream, "queue", lambda *a: (may_queue.wait(), queue(*a), has_queued.set())[1]
            )
            handle = comm.nonblocking.all_reduce(x)
            if comm.rank:  # Which launch the two in the opposite order to rank 0.
                may_queue.set()
                has_queued.wait()
            second = other.all_reduce(x)
            may_queue.set()
            for result in (handle.wait(), second):
                check(result, np.full(99, comm.size, np.float32), device)


def lose_the_last_rank(comm, monkeypatch):
    """It comes to the handshakes, but its GPU never starts."""
    if comm.rank == comm.size - 1:
        monkeypatch.setattr(executor.Executor, "launch", lambda *_: None)
    return comm.rank != comm.size - 1


@pytest.mark.parametrize("stream_ordered", [False, True])
def test_a_lost_peer_is_named_and_leaves_the_gpu_free(stream_ordered, monkeypatch):
    with setting("kernel") as (comm, device):
        x = device.put(np.ones(9999, np.float32))
        comm.all_reduce(x, algorithm="ring")
        is_waiting = lose_the_last_rank(comm, monkeypatch)
        WORLD.Barrier()
        comm._dispatcher.transport.timeout = 1.5

        def work():
            with comm._dispatcher.ordering(stream_ordered):
                comm.all_reduce(x, algorithm="ring")
            device.finish()  # Which only the kernel's own deadline ends.
            comm._dispatcher.wait_for_gpu("barrier")

        if is_waiting:
            with pytest.raises(hetps.PeerTimeoutError, match=rf"1.5 s for rank {comm.size - 1} on"):
                work()
            device.finish()
            with pytest.raises(hetps.HetpsError, match="cannot be used"):
                comm.all_reduce(x)
        else:
            work()
        WORLD.Barrier()


def test_an_abort_ends_the_waits_and_a_late_peer_gets_no_later_calls_data():
    with setting("kernel") as (comm, device):
        x, out = (device.put(np.ones(9, np.float32)) for _ in range(2))
        comm.all_reduce(x, algorithm="direct")
        launch = [*comm._dispatcher._remembered.values()][-1].choice.launch
        comm._dispatcher.transport.timeout = 3600
        if comm.rank:
            launch.backend.executor.abort()
            for _ in range(3):
                launch.queue(x, out)
                x += 1
            device.finish()
        WORLD.Barrier()
        if comm.rank == 0:
            launch.queue(x, out)
            check(out, np.full(9, comm.size, np.float32), device)
        assert launch.backend.executor.gave_up == (comm.rank != 0)
        WORLD.Barrier()
        comm._dispatcher.unusable = "spoilt by this test"


@pytest.fixture
def notes(monkeypatch):
    said = []
    monkeypatch.setattr(context, "_announced", set())
    monkeypatch.setattr(context.logger, "info", said.append)
    return said


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (("goes_first ? total : value", "value - value"), "gave wrong sums"),
        (("if (channel.operands[index].flag)", "if (false)"), "did not finish"),
        (("struct Status", "nonsense"), "could not be set up"),
    ],
)
def test_a_kernel_that_fails_its_trial_on_one_rank_is_used_by_none(
    fault, reason, notes, launches, monkeypatch
):
    source = executor.source
    if WORLD.rank == 1:
        monkeypatch.setattr(executor, "source", lambda *given: source(*given).replace(*fault))
    monkeypatch.setattr(executor, "compiled", functools.cache(executor.compiled.__wrapped__))
    monkeypatch.setattr(set_up, "compiled", executor.compiled)
    if reason == "did not finish":
        monkeypatch.setattr(set_up, "_TRIAL_SECONDS", 0.2)
    with setting("kernel") as (comm, device):
        launches.clear()
        check(comm.all_reduce(device.put(np.ones(7))), np.full(7, float(comm.size)), device)
    assert not launches
    assert sum(reason in note for note in notes) == (comm.rank == 0)


@gpus.needs_standin
@pytest.mark.parametrize("mps", ["0", "1"])
def test_ranks_that_share_a_gpu_use_the_kernel_only_under_mps(mps):
    with setting("kernel", index=0, HETPS_CUDA_KERNEL=None, STANDIN_MPS=mps) as (comm, _):
        assert bool(comm._dispatcher.gpus.kernel) == (mps == "1")
        assert ("share a GPU" in comm._dispatcher.gpus.why_no_kernel) == (mps == "0")


def test_a_bad_switch_is_refused_on_every_rank():
    with pytest.raises(hetps.HetpsError, match="HETPS_CUDA_KERNEL must be 0 or 1"):
        setting("kernel", HETPS_CUDA_KERNEL="yes" if WORLD.rank else "1").__enter__()


@gpus.needs_standin
def test_closing_frees_the_kernels_memory():
    with setting("kernel") as (comm, device):
        runtime, part = device.cupy.cuda.runtime, comm.split(0)
        gc.collect()
        before = len(runtime._allocated), len(runtime._opened)
        with part.stream_ordered():
            total = part.all_reduce(device.put(np.ones(3, np.float32)))
        assert len(runtime._opened) == before[1] + 2 * (comm.size - 1)
        part.close()
        assert (len(runtime._allocated), len(runtime._opened)) == before
        check(total, np.full(3, comm.size, np.float32), device)
