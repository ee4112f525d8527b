"""Every collective and algorithm against NumPy, on the job's ranks and on one or two fewer."""

import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI

import hetps
from hetps._comm.algorithms import registry
from hetps._comm.algorithms.collective import COLLECTIVES

from arrays import CASES, LAYOUTS, assert_same, call, examples, inputs, outcome

WORLD = MPI.COMM_WORLD
EVERY = [
    (name, each) for name, kind in COLLECTIVES.items() for each in ["auto", *registry.names(kind)]
]


@pytest.fixture(scope="session")
def teams(make_comm):
    """For each n: a communicator of the first n ranks, or None on the others."""
    return {n: make_comm(ranks=n) for n in range(1, WORLD.size + 1)}


@pytest.mark.parametrize("name", COLLECTIVES)
@examples(50, WORLD.size)
@given(data=st.data())
def test_any_call_equals_numpy(teams, name, data):
    ranks = data.draw(st.integers(max(1, WORLD.size - 2), WORLD.size))
    op, dtype = data.draw(st.sampled_from(CASES))
    lengths = st.sampled_from([0, 1, 2, 7, 12, 41])
    cut = COLLECTIVES[name].chunks(ranks) is not None
    shape = data.draw(st.lists(lengths, min_size=cut, max_size=3))
    root = data.draw(st.integers(0, ranks - 1))
    algorithm = data.draw(st.just("auto") | st.sampled_from(registry.names(COLLECTIVES[name])))
    axes = {}
    if name == "all_to_all":
        axis = st.integers(-len(shape), len(shape) - 1)
        axes = {"split_axis": data.draw(axis), "concat_axis": data.draw(axis)}
    shapes = [list(shape) for _ in range(ranks)]
    if name in ("gather", "all_gather", "all_to_all") and data.draw(st.booleans()):
        for own in shapes:
            own[axes.get("concat_axis", 0)] = data.draw(lengths)
    # Each rank has its own habits: they are no part of what the ranks must agree on.
    layouts = st.just("plain") | st.sampled_from(list(LAYOUTS))
    habits = [data.draw(st.tuples(layouts, st.none() | layouts, st.booleans())) for _ in shapes]
    if (comm := teams[ranks]) is None:
        return

    arrays, (layout, target, omits) = inputs(shapes, dtype), habits[comm.rank]
    expected = outcome(name, arrays, comm.rank, op, root, **axes)
    omits = omits and name in ("broadcast", "scatter") and comm.rank != root
    x = None if omits else LAYOUTS[layout](arrays[comm.rank])
    out = LAYOUTS[target](np.ones_like(expected)) if target and expected is not None else None
    for _ in range(2):  # The second call may take the C extension's shortcut.
        result = call(comm, name, x, op, root, out=out, algorithm=algorithm, **axes)
        assert_same(result, expected)
        assert out is None or result is out
        assert omits or (x == arrays[comm.rank]).all()


@pytest.mark.parametrize(("name", "algorithm"), EVERY)
def test_large_arrays_in_and_out_of_place(comm, name, algorithm):
    # The larger gives each rank several slices. Its cost grows as the cube of the ranks.
    sliced = "whole" not in algorithm and (comm.size <= 3 or algorithm == "auto")
    for rows in [9_001, 50_003 * comm.size][: 1 + sliced]:
        arrays, root = inputs([(rows, 3)] * comm.size, np.float64), comm.size - 1
        x, expected = arrays[comm.rank], outcome(name, arrays, comm.rank, "sum", root)
        assert_same(call(comm, name, x, root=root, algorithm=algorithm), expected)

        # In place as NCCL has it: the smaller array is this rank's piece of the larger.
        out = None
        if expected is not None and name in ("gather", "all_gather"):
            out = np.zeros_like(expected)
            x = np.array_split(out, comm.size)[comm.rank]
            x[...] = arrays[comm.rank]
        elif name in ("scatter", "reduce_scatter"):
            out = np.array_split(x, comm.size)[comm.rank]
        elif expected is not None and expected.shape == x.shape:
            out = x
        assert_same(call(comm, name, x, root=root, out=out, algorithm=algorithm), expected)


@pytest.mark.parametrize("name", COLLECTIVES)
def test_results_too_large_for_the_caches(teams, name):
    if comm := teams[2]:
        arrays = inputs([(2**22 + 6,)] * 2, np.float32)
        expected = outcome(name, arrays, comm.rank)
        out = None if expected is None else np.zeros(expected.size + 1, np.float32)[1:]
        assert_same(call(comm, name, arrays[comm.rank], out=out), expected)


@pytest.mark.parametrize("name", COLLECTIVES)
def test_tensors_come_back_as_tensors(comm, name):
    torch = pytest.importorskip("torch")
    arrays = inputs([(7, 2)] * comm.size, np.float32)
    x = torch.tensor(arrays[comm.rank]).to(torch.bfloat16)
    result = call(comm, name, None if comm.rank and name in ("broadcast", "scatter") else x)
    assert result is None or result.dtype == torch.bfloat16
    assert_same(
        None if result is None else result.float().numpy(), outcome(name, arrays, comm.rank)
    )


def test_split_groups_ranks_by_color(comm):
    part = comm.split(None if comm.rank == 2 else ["even", np.int64(7)][comm.rank % 2])
    members = [rank for rank in range(comm.size) if rank % 2 == comm.rank % 2 and rank != 2]
    if comm.rank == 2:
        assert part is None
    else:
        assert part.all_gather(np.array([comm.rank])).tolist() == members
    with pytest.raises(hetps.HetpsError, match="color must be"):
        comm.split(1.5)


@pytest.mark.parametrize("bucket_bytes", [0, 2000, 1 << 20])
def test_many_arrays_are_reduced_in_buckets(comm, bucket_bytes):
    forms = [((3, 4), "f4"), ((), "f4"), ((0,), "i8"), ((40_000,), "f8"), ((5,), "i8")] * 12
    everyones = {
        f"p{n}": inputs([shape] * comm.size, dtype) for n, (shape, dtype) in enumerate(forms)
    }
    names = list(everyones)[:: 1 if comm.rank else -1]
    mine = {name: LAYOUTS["strided"](everyones[name][comm.rank]) for name in names}
    fresh = comm.all_reduce_many(mine, bucket_bytes=bucket_bytes)
    assert list(fresh) == names
    listed = [mine[name] for name in everyones]
    assert comm.all_reduce_many(listed, out=listed, bucket_bytes=bucket_bytes) is listed
    for name, arrays in everyones.items():
        assert_same(fresh[name], outcome("all_reduce", arrays, comm.rank))
        assert_same(mine[name], fresh[name])


def test_small_arrays_share_one_call(comm, monkeypatch):
    calls, reduce = [], comm.all_reduce
    monkeypatch.setattr(comm, "all_reduce", lambda *args: calls.append(reduce(*args)))
    comm.all_reduce_many([np.ones(10)] * 100)
    assert len(calls) == 1


def test_nonblocking_calls_finish_while_the_caller_does_something_else(comm):
    x = np.arange(300_000.0)
    handles = [comm.nonblocking.all_reduce(x), comm.nonblocking.gather(x[:2], root=1)]
    assert comm.all_reduce(np.ones(1)) == comm.size
    handles.append(comm.nonblocking.all_reduce_many([x[:3]], op="max"))
    while not handles[-1].done():
        time.sleep(0.001)
    total, gathered, (largest,) = (handle.wait() for handle in handles)
    assert_same(total, comm.size * x)
    assert_same(gathered, np.tile(x[:2], comm.size) if comm.rank == 1 else None)
    assert_same(largest, x[:3])


def test_a_nonblocking_call_returns_before_the_others_have_come(comm):
    if comm.rank == 0:
        handle = comm.nonblocking.all_reduce(np.ones(comm.rank + 1))
        assert not handle.done()
        for rank in range(1, comm.size):
            comm.send(np.ones(1), rank)
    else:
        comm.recv(0)
    if comm.rank:
        handle = comm.nonblocking.all_reduce(np.ones(comm.rank + 1))
    with pytest.raises(hetps.MismatchError):
        handle.wait()


@pytest.mark.parametrize("name", [*COLLECTIVES, "all_reduce_many"])
def test_a_blocking_call_sees_what_earlier_nonblocking_calls_wrote(comm, name):
    for _ in range(2):  # The second call may take the C extension's shortcut.
        x = np.ones(comm.size)
        for _ in range(3):
            comm.nonblocking.all_reduce(x, out=x)
        if name == "all_reduce_many":
            name, result = "all_reduce", comm.all_reduce_many([x[::-1]], out=[x])[0]
        else:
            result = call(comm, name, x)
        written = np.full(comm.size, comm.size**3.0)
        assert_same(result, outcome(name, [written] * comm.size, comm.rank))


def test_a_users_own_algorithm_runs(comm):
    def relay(team):
        steps = [hetps.Step("receive", [1, 0], team.rank - 1)] * (team.rank > 0)
        steps += [hetps.Step("send", [1, 0], team.rank + 1)] * (team.rank < team.size - 1)
        return hetps.Plan(2, steps)

    name = f"relay-{len(registry.names(COLLECTIVES['broadcast']))}"
    hetps.register_algorithm("broadcast", name, relay, sizes=[1])
    try:
        assert comm.broadcast(np.arange(9) + comm.rank, algorithm=name).tolist() == list(range(9))
        with pytest.raises(hetps.HetpsError, match=r"wrong for .* with root 1"):
            comm.broadcast(np.arange(9), root=1, algorithm=name)
        comm.barrier()
    finally:
        registry._registered.clear()
