"""The collectives' contract, on NumPy and on CuPy by each transfer path."""

import contextlib
import gc
import weakref
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI

import hetps
from hetps._comm.algorithms import registry
from hetps._comm.algorithms.collective import COLLECTIVES
from hetps._comm.transport.routes import TransferPath
from hetps._core.devices import HOST, to_host

import gpus
from arrays import GPU_CASES, call, examples, inputs, outcome
from devices import PATHS, check, setting

WORLD = MPI.COMM_WORLD
LAYOUTS = {
    "plain": lambda put, x: put(x.copy()),
    "fortran": lambda put, x: put(x.T.copy()).T,
    "strided": lambda put, x: put(np.stack([x, x], axis=-1))[..., 0],
    "offset": lambda put, x: put(np.append(np.zeros(1, x.dtype), x))[1:].reshape(x.shape),
}


@pytest.fixture(scope="class", params=["numpy", *PATHS])
def place(request):
    with setting(request.param) as pair:
        yield pair


def foreign(x, protocol="__dlpack__"):
    """Another library's array on the memory of `x`."""
    members = {"_standin_array": x, protocol: getattr(x, protocol, None)}
    if protocol == "__dlpack__":
        members["__dlpack_device__"] = lambda self: (2, x.device.id)
    return type("Foreign", (), members)()


def on_a_stream(device):
    return contextlib.nullcontext() if device is HOST else device.side_stream()


class TestContract:
    @pytest.mark.parametrize("name", COLLECTIVES)
    @examples(15, WORLD.size)
    @given(data=st.data())
    def test_any_call_equals_numpy(self, place, name, data):
        (comm, device), kind = place, COLLECTIVES[name]
        op, dtype = data.draw(st.sampled_from(GPU_CASES))
        lengths = st.sampled_from([12, 41, 7, 2, 1, 0])
        shape = data.draw(st.lists(lengths, min_size=kind.chunks(1) is not None, max_size=2))
        root = data.draw(st.integers(0, comm.size - 1))
        algorithm = data.draw(st.just("auto") | st.sampled_from(registry.names(kind)))
        axis = st.integers(0, max(0, len(shape) - 1))
        axes = {"split_axis": data.draw(axis), "concat_axis": data.draw(axis)}
        axes = axes if name == "all_to_all" else {}
        shapes = [list(shape) for _ in range(comm.size)]
        for own in shapes if "gather" in name and data.draw(st.booleans()) else ():
            own[0] = data.draw(lengths)
        layouts = st.sampled_from(list(LAYOUTS.values()))
        habits = [data.draw(st.tuples(layouts, st.none() | layouts, st.booleans())) for _ in shapes]

        arrays, (layout, target, omits) = inputs(shapes, dtype), habits[comm.rank]
        expected = outcome(name, arrays, comm.rank, op, root, **axes)
        omits = omits and name in ("broadcast", "scatter") and comm.rank != root
        x = None if omits else layout(device.put, arrays[comm.rank])
        wanted = target and expected is not None
        out = target(device.put, np.ones_like(expected)) if wanted else None
        result = call(comm, name, x, op, root, out=out, algorithm=algorithm, **axes)
        check(result, expected, device)
        assert out is None or result is out
        assert omits or (to_host(x) == arrays[comm.rank]).all()

    @pytest.mark.parametrize("algorithm", ["auto", "doubling"])
    def test_a_large_array_in_place_goes_in_many_slices_and_pieces(self, place, algorithm):
        comm, device = place
        rows = 1_200_000 * (2 if algorithm == "auto" else 3)
        x = device.put(np.arange(rows, dtype=np.int32) + comm.rank)
        with pytest.MonkeyPatch.context() as patch:
            width = (13 if algorithm == "doubling" else 1) << 20
            if comm._dispatcher.gpus:
                patch.setattr(comm._dispatcher.group._gpu_plans, "slice_bytes", width)
            comm.all_reduce(x, out=x, algorithm=algorithm)
        check(x, np.arange(rows, dtype=np.int32) * comm.size + sum(range(comm.size)), device)

    def test_a_buffer_still_being_written_on_another_stream_is_waited_for(self, place):
        comm, device = place
        with on_a_stream(device):
            x = device.put(np.zeros(100_000, np.float32))
            for _ in range(50):
                x += 1
            total = comm.all_reduce(x)
        # Read on the default stream, which knows nothing of the other.
        check(total, np.full(100_000, 50 * comm.size, np.float32), device)

    def test_a_nonblocking_call_follows_its_callers_stream(self, place):
        comm, device = place
        with on_a_stream(device):
            x = device.put(np.zeros(1000))
            x += 2
            handle = comm.nonblocking.all_reduce(x)
        check(handle.wait(), np.full(1000, 2.0 * comm.size), device)

    def test_16_bit_floats_accumulate_in_float32_and_nans_are_kept(self, place):
        comm, device = place
        large = np.full(9, 60_000, np.float16)
        check(comm.all_reduce(device.put(large), "mean"), large, device)
        odd = device.put(np.array([np.nan if comm.rank == 1 else 1.0]))
        assert np.isnan(to_host(comm.all_reduce(odd, "max"))).all()

    def test_many_arrays_and_point_to_point(self, place):
        comm, device = place
        arrays = [np.arange(5.0), np.ones((2, 3), "f4"), np.arange(90_000.0), np.ones(2)]
        for result, x in zip(comm.all_reduce_many([*map(device.put, arrays)]), arrays, strict=True):
            check(result, x * comm.size, device)
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        for out in (None, device.put(np.zeros((3, 2))).T):
            comm.send(device.put(np.full((2, 3), float(comm.rank))), after)
            check(comm.recv(before, out), np.full((2, 3), float(before)), device)


@pytest.mark.parametrize("path", ["ipc", "nccl"])
def test_every_op_and_dtype_has_a_kernel_that_equals_numpy(path):
    with setting(path) as (comm, device):
        for op, dtype in GPU_CASES:
            arrays = inputs([(67 * comm.size,)] * comm.size, dtype)
            result = comm.all_reduce(device.put(arrays[comm.rank]), op)
            check(result, outcome("all_reduce", arrays, comm.rank, op), device)


@pytest.mark.parametrize(
    ("dtype", "op"),
    [(dtype, op) for dtype in ("f2", "bfloat16", "f4", "c8") for op in ("sum", "prod", "mean")]
    + [(dtype, op) for dtype in ("i1", "i8") for op in ("sum", "prod")],
)
def test_the_kernels_round_and_wrap_as_numpy_does(dtype, op):
    with setting("staged") as (comm, device):
        random = np.random.default_rng(comm.rank)
        x = (random.normal(size=999) * (2**62 / 9 if dtype == "i8" else 30)).astype(dtype)
        result = comm.all_reduce(device.put(x), op, algorithm="tree")
        check(result, comm.all_reduce(x, op, algorithm="tree"), device)


@pytest.mark.parametrize(
    ("path", "expected"), [("ipc", TransferPath.IPC), ("staged", TransferPath.STAGED)]
)
def test_the_transfer_path_between_two_ranks_is_the_one_meant(path, expected):
    with setting(path) as (comm, _):
        assert list(comm._dispatcher.gpus.routes.pairs()) == [expected]


@gpus.needs_standin
def test_without_peer_access_buffers_are_staged():
    with setting("ipc", STANDIN_NO_PEER_ACCESS="1") as (comm, device):
        assert list(comm._dispatcher.gpus.routes.pairs()) == [TransferPath.STAGED]
        check(comm.all_reduce(device.put(np.ones(9))), np.full(9, float(comm.size)), device)


@gpus.needs_standin
@pytest.mark.parametrize("path", ["ipc", "staged", "aware"])
def test_the_stand_in_gives_wrong_numbers_when_an_event_is_missing(path, monkeypatch):
    with setting(path) as (comm, device):
        mark = device.mark
        # Transfers no longer wait for the current stream, but still for their own copies.
        monkeypatch.setattr(
            device, "mark", lambda stream=None: mark(stream or device.side_stream())
        )
        total = to_host(comm.all_reduce(device.put(np.ones(999, np.int32))))
        assert (total != comm.size).any()


@gpus.needs_standin
@pytest.mark.parametrize("path", ["staged", "nccl"])
def test_a_device_error_while_an_event_is_polled_is_raised_at_once(path, monkeypatch):
    with setting(path) as (comm, device), monkeypatch.context() as patch:
        runtime, x = device.cupy.cuda.runtime, device.put(np.ones(9))
        reading, query, polls = device.read(x[0]), runtime.eventQuery, []
        patch.setattr(runtime, "eventQuery", lambda event: polls.append(event) or query(event))
        patch.setattr(runtime, "_fault", 700)
        assert not device.mark().done
        for wait in (reading.arrived, lambda: comm.all_reduce(x)):
            polls.clear()
            with pytest.raises(runtime.CUDARuntimeError, match="cudaErrorIllegalAddress"):
                wait()
            assert len(polls) == 1
        device.cupy.cuda.get_current_stream()._work.clear()


@gpus.needs_standin
def test_an_old_nccl_takes_ranks_on_one_gpu_only_if_they_seem_to_be_on_different_hosts():
    for host, usable in (("one", False), (f"rank{WORLD.rank}", True)):
        variables = {"STANDIN_NCCL": "22809", "NCCL_HOSTID": host}
        with setting("nccl", index=0, **variables) as (comm, _):
            assert bool(comm._dispatcher.gpus.nccl) == usable
            assert ("NCCL 2.28.9 refuses" in comm._dispatcher.gpus.why_no_nccl) != usable


@gpus.needs_standin
def test_the_stand_in_converts_nothing_by_itself():
    x = gpus.load_cupy().asarray(np.ones(3))
    for mistake in (np.asarray, lambda x: x + np.ones(3), lambda x: x.fill(np.ones(3))):
        with pytest.raises(TypeError):
            mistake(x)


@pytest.mark.parametrize("name", [name for name in COLLECTIVES if "scan" not in name])
def test_nccl_runs_every_collective_even_and_uneven(name):
    with setting("nccl") as (comm, device):
        for rows in (4 * comm.size, 4 * comm.size + 1):
            shapes = [
                (rows + rank * (rows % 2) * ("gather" in name), 3) for rank in range(comm.size)
            ]
            arrays = inputs(shapes, np.float16)
            x = device.put(arrays[comm.rank])
            result = call(comm, name, x, "mean", 1, algorithm="nccl")
            check(result, outcome(name, arrays, comm.rank, "mean", 1), device)


def test_auto_takes_nccl_only_where_its_results_are_exact(monkeypatch):
    with setting("nccl") as (comm, device):
        nccl, used = comm._dispatcher.gpus.nccl, []
        run = nccl.bind
        monkeypatch.setattr(
            nccl, "bind", lambda *args: used.append(args[0].dtype.name) or run(*args)
        )
        for dtype in ("float32", "float16", "int16", "int64"):
            comm.all_reduce(device.put(np.ones(5, dtype)))
        assert used == ["float32", "int64"]


def test_what_nccl_cannot_do_is_refused_everywhere():
    with setting("nccl") as (comm, device):
        with pytest.raises(hetps.HetpsError, match=r"NCCL has no sum of int16\. Or use"):
            comm.all_reduce(device.put(np.ones(3, np.int16)), algorithm="nccl")
        with pytest.raises(hetps.HetpsError, match="only GPU buffers"):
            comm.all_reduce(np.ones(3), algorithm="nccl")
        with pytest.raises(hetps.MismatchError):
            comm.all_reduce(np.ones(3), algorithm="nccl" if comm.rank else "auto")
        comm.barrier()


@pytest.mark.parametrize("first_call", [True, False])
def test_ranks_that_mix_host_and_gpu_buffers_are_told_so(first_call):
    with setting("ipc") as (comm, device):
        comm = hetps.Communicator(WORLD, timeout=60) if first_call else comm
        with pytest.raises(hetps.MismatchError, match=r"rank 1: .* on a GPU\nPut every rank's"):
            comm.all_reduce(device.put(np.ones(3)) if comm.rank == 1 else np.ones(3))
        with pytest.raises(hetps.HetpsError, match="different devices"):
            comm.all_reduce(device.put(np.ones(3)), out=np.ones(3))
        comm.barrier()


@gpus.needs_standin
@pytest.mark.parametrize("uneven", [0, 1])
def test_one_rank_out_of_memory_is_reported_everywhere(uneven, monkeypatch):
    with setting("ipc") as (comm, device):
        x = device.put(np.ones(1000 + uneven * comm.rank))
        monkeypatch.setenv("STANDIN_LARGEST_ARRAY", "9000" if comm.rank == 1 else "999999")
        with pytest.raises(hetps.HetpsError, match=r"rank 1: .*too little memory"):
            comm.all_gather(x)
        check(comm.all_reduce(x[:2]), np.full(2, float(comm.size)), device)


@pytest.mark.parametrize("protocol", ["__dlpack__", "__cuda_array_interface__"])
def test_other_libraries_arrays_are_used_without_a_copy(protocol):
    with setting("ipc") as (comm, device):
        x = device.put(np.ones(4))
        theirs = foreign(x, protocol)
        comm.all_reduce(theirs, out=theirs)
        check(x, np.full(4, float(comm.size)), device)


def test_cupy_sees_no_overlap_between_imports_that_begin_at_different_addresses():
    with setting("ipc") as (_, device):
        x = device.put(np.ones(4))
        whole, tail = (device.cupy.from_dlpack(foreign(each)) for each in (x, x[1:]))
        assert np.may_share_memory(x, x[1:])
        assert not np.may_share_memory(whole, tail)


@pytest.mark.parametrize("path", ["ipc", "nccl"])
def test_imports_of_one_array_may_overlap_in_any_way(path):
    """PyTorch's CUDA tensors come in like this, through DLPack."""
    with setting(path) as (comm, device):
        rows = 6 * comm.size
        before = inputs([(3 * rows,)] * comm.size, np.float32)
        arrays = [each[rows : 2 * rows] for each in before]
        for name in ("reduce_scatter", "all_reduce", "all_to_all"):
            result = outcome(name, arrays, comm.rank)
            for algorithm, shift in product(
                ("auto", "mpi", "pairwise" if name == "all_to_all" else "ring"),
                (6 * comm.rank, 6 * (comm.size - 1 - comm.rank), 1, -2),
            ):
                place = slice(rows + shift, rows + shift + len(result))
                memory, expected = device.put(before[comm.rank]), before[comm.rank].copy()
                expected[place] = result
                x, out = foreign(memory[rows : 2 * rows]), foreign(memory[place])
                call(comm, name, x, out=out, algorithm=algorithm)
                check(memory, expected, device)
        tied = device.put(np.ones(100_000, np.float32))
        both = [foreign(tied), foreign(tied)]
        comm.all_reduce_many(both, out=both)
        check(tied, np.full(100_000, comm.size, np.float32), device)
        with pytest.raises(hetps.HetpsError, match="share memory"):
            comm.all_reduce_many([tied[:4], tied[:4]], out=[foreign(tied[:4]), foreign(tied[2:6])])


@gpus.needs_standin
@pytest.mark.parametrize("closes", [True, False])
def test_nccl_and_ipc_are_closed_by_all_ranks_together(closes):
    with setting("nccl") as (comm, device):
        opened, part = device.cupy.cuda.runtime._opened, comm.split(0)
        before = len(opened)
        part.all_reduce(device.put(np.ones(3)))
        of_nccl = weakref.ref(part._dispatcher.gpus.nccl._comm)
        if comm.rank == 0 and not closes:
            del part
            gc.collect()
        comm.split(None)
        assert of_nccl()._open
        of_nccl = of_nccl()
        if closes:
            part.close()
        else:
            part = None
            comm.split(None)
        assert not of_nccl._open
        assert len(opened) == before


@gpus.needs_hardware
@pytest.mark.parametrize("path", ["ipc", "nccl"])
def test_cuda_tensors_on_their_own_stream(path):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    with setting(path) as (comm, device), torch.cuda.stream(torch.cuda.Stream(device.name)):
        for dtype in (torch.float32, torch.bfloat16):
            x = torch.zeros(1 << 22, dtype=dtype, device=device.name)
            for _ in range(8):
                x += 1
            total = comm.all_reduce(x)
            assert (total.dtype, total.device) == (dtype, x.device)
            assert (total == 8 * comm.size).all()
        x = torch.arange(6.0 * comm.size, device=device.name)
        expected = x[6 * comm.rank :][:6] * comm.size
        assert torch.equal(comm.reduce_scatter(x, out=x[1:7]), expected)


@pytest.mark.parametrize(("path", "on_the_host"), [("ipc", ()), ("ipc", (-1,)), ("staged", (0,))])
def test_the_parameter_server_keeps_gpu_arrays_there(path, on_the_host, monkeypatch):
    with setting(path) as (_, device):
        device = HOST if WORLD.rank in [n % WORLD.size for n in on_the_host] else device
        shapes = {"w": np.zeros(3, np.float16), "long": np.zeros(70_000, np.float32)}
        ps = hetps.ParameterServer({k: device.put(a) for k, a in shapes.items()}, D=0, Nm=2)
        with monkeypatch.context() as patch:
            if not on_the_host:
                forbid_copies_to_the_host(patch, device)
            for _ in range(3 * (ps.worker is not None)):
                ps.push({name: values * 0 + 1 for name, values in ps.pull().items()})
            final = ps.serve() if ps.worker is None else ps.close()
        for name, start in shapes.items():
            check(final[name], start + 3 * ps.workers, device)


def forbid_copies_to_the_host(patch, device):
    """Of anything but a flag. Only the stand-in's arrays can be patched."""
    if not gpus.REAL:
        get = device.cupy.ndarray.get
        patch.setattr(device.cupy.ndarray, "get", lambda a: get(a) if a.size == 1 else 1 / 0)
    patch.setattr(device, "pinned", None)


@pytest.mark.parametrize("path", ["ipc", "aware"])
def test_long_messages_go_from_gpu_to_gpu_and_keep_their_order(path, monkeypatch):
    with setting(path) as (comm, device):
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        x, out = device.put(np.zeros((300, 200))), device.put(np.zeros((200, 300))).T
        with monkeypatch.context() as patch:
            forbid_copies_to_the_host(patch, device)
            received = []
            for _ in range(2):
                for tag in (0, 1, 0):
                    x += 1
                    comm.send(x[::-1], after, tag)
                received += [comm.recv(before, tag=1), comm.nonblocking.recv(before).wait()]
                received.append(comm.recv(None, out)[0].copy())
                comm.barrier()
        for result, value in zip(received, (2, 1, 3, 5, 4, 6), strict=True):
            check(result, np.full((300, 200), float(value)), device)
        assert sum(map(len, comm._dispatcher.mailbox.gpu._buffers.values())) <= 3
        comm.send(x, after)
        check(comm.recv(before, np.zeros((300, 200))), np.full((300, 200), 6.0), HOST)
        comm.send(x, after)  # Which nobody receives.
        comm.close()


@gpus.needs_standin
def test_a_message_goes_through_the_host_when_the_gpu_is_full(monkeypatch):
    with setting("ipc") as (comm, device):
        monkeypatch.setenv("STANDIN_FULL", "1")
        x, after = np.ones(1 << 18, np.uint8), (comm.rank + 1) % comm.size
        check(comm.sendrecv(device.put(x), after, None)[0], x, device)


def test_a_host_array_never_gets_the_description_of_a_gpu_message():
    with setting("ipc") as (comm, device):
        x = device.put(np.ones(1 << 18, np.uint8))
        if comm.rank == 0:
            comm.send(len(comm._dispatcher.mailbox.gpu.post(x, 1)), 1)
            comm.send(np.ones(3, np.uint8), 1)
            comm.send(x, 1)
        elif comm.rank == 1:
            length = comm.recv(0)
            comm.recv(0, np.empty(3, np.uint8))
            with pytest.raises(hetps.HetpsError, match="pass an out like the result"):
                comm.recv(0, np.empty(length, np.uint8))
        comm.barrier()
