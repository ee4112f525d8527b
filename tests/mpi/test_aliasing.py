"""Inputs and outputs that share memory: NumPy's result on copies of the inputs, or a refusal."""

import enum
import functools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI

import hetps
from hetps._comm.algorithms import registry
from hetps._comm.algorithms.collective import COLLECTIVES

from arrays import assert_same, call, examples, outcome

STEPS = st.sampled_from([1, 1, 1, 2, -1])


@functools.cache
def memory_of(rank, length):
    return np.random.default_rng(rank).integers(-99, 99, length).astype(float)


def window(memory, start, step, shape):
    size = math.prod(shape)
    return memory[start : start + size * abs(step)][::step].reshape(shape)


def waited(comm, blocking):
    class Waiting:
        def __getattr__(self, name):
            return lambda *args, **keys: getattr(comm.nonblocking, name)(*args, **keys).wait()

    return comm if blocking else Waiting()


@pytest.mark.parametrize("name", COLLECTIVES)
@examples(20, MPI.COMM_WORLD.size)
@given(data=st.data())
def test_x_and_out_may_overlap_in_any_way(comm, name, data):
    ranks = range(comm.size)
    rows = data.draw(st.sampled_from([comm.size, 2 * comm.size + 1, 6000 * comm.size]))
    shape, root = (rows, 2), data.draw(st.sampled_from(ranks))
    algorithm = data.draw(st.just("auto") | st.sampled_from(registry.names(COLLECTIVES[name])))
    # Out begins some whole pieces and a few elements from x, so it is often just in place.
    shift = st.tuples(st.integers(-comm.size, comm.size), st.sampled_from([0, 0, 1, -2]))
    places = [data.draw(st.tuples(STEPS, STEPS, shift)) for _ in ranks]
    caller = waited(comm, data.draw(st.booleans()))

    x_step, out_step, (pieces, elements) = places[comm.rank]
    piece = 2 * rows if "gather" in name else 2 * (rows // comm.size)
    middle = 2 * rows * comm.size + 2
    start = middle + pieces * piece + elements
    before = [memory_of(rank, 5 * middle) for rank in ranks]
    arrays = [window(before[rank], middle, places[rank][0], shape) for rank in ranks]
    result, expected = outcome(name, arrays, comm.rank, root=root), before[comm.rank].copy()
    if result is not None:
        window(expected, start, out_step, result.shape)[...] = result
    for _ in range(2):  # The second call may take the C extension's shortcut.
        memory = before[comm.rank].copy()
        out = None if result is None else window(memory, start, out_step, result.shape)
        x = window(memory, middle, x_step, shape)
        call(caller, name, x, root=root, out=out, algorithm=algorithm)
        assert_same(memory, expected)


@examples(80, MPI.COMM_WORLD.size)
@given(data=st.data())
def test_many_arrays_are_right_unless_two_results_need_the_same_memory(comm, data):
    place = st.tuples(st.sampled_from([0, 1, 4, 8, 16, 24]), STEPS)
    entry = st.tuples(st.sampled_from([0, 1, 4, 4]), place, st.none() | place)
    entries = data.draw(st.lists(entry, min_size=1, max_size=3))
    entries += data.draw(st.lists(st.sampled_from(entries), max_size=1))
    bucket_bytes = data.draw(st.sampled_from([0, 128, 1 << 20]))
    caller = waited(comm, data.draw(st.booleans()))

    def views(memory):
        xs = [window(memory, *x, [size]) for size, x, _ in entries]
        return xs, [window(memory, *(out or x), [size]) for size, x, out in entries]

    memory = memory_of(comm.rank, 32).copy()
    expected, total = memory.copy(), sum(memory_of(rank, 32) for rank in range(comm.size))
    distinct = {(tuple(x), tuple(out)) for x, out in zip(*views(np.arange(32)), strict=True)}
    written = [index for _, out in distinct for index in out]
    xs, outs = views(memory)
    if len(set(written)) < len(written):
        with pytest.raises(hetps.HetpsError, match="share memory"):
            caller.all_reduce_many(xs, out=outs, bucket_bytes=bucket_bytes)
    else:
        caller.all_reduce_many(xs, out=outs, bucket_bytes=bucket_bytes)
        for x, out in distinct:
            expected[list(out)] = total[list(x)]
    assert_same(memory, expected)


def test_a_tied_array_is_summed_once_and_must_be_tied_on_all_ranks(comm):
    tied = np.ones(100_000, np.float32)
    arrays = {"embedding": tied, "head": tied}
    comm.all_reduce_many(arrays, out=arrays)
    assert (tied == comm.size).all()
    arrays["head"] = tied if comm.rank else tied + 1
    with pytest.raises(hetps.MismatchError, match="'head' tied to 'embedding'"):
        comm.all_reduce_many(arrays, out=arrays)
    assert (tied == comm.size).all()


def test_an_out_whose_elements_share_memory_is_refused(comm):
    windows = np.lib.stride_tricks.sliding_window_view(np.zeros(4), 2, writeable=True)
    with pytest.raises(hetps.HetpsError, match="share memory"):
        comm.all_reduce(np.ones((3, 2)), out=windows)


def test_conjugate_and_negative_views_give_their_values(comm):
    torch = pytest.importorskip("torch")
    z = torch.tensor([1 + 2j, 3 - 4j])
    for x, values in [(z.conj(), [1 - 2j, 3 + 4j]), (z.conj().imag, [-2, 4])]:
        total = [comm.size * value for value in values]
        assert comm.all_reduce(x).tolist() == comm.all_reduce_many([x])[0].tolist() == total
        assert comm.broadcast(x).tolist() == values
        comm.send(x, comm.rank)
        assert comm.recv(comm.rank).tolist() == values
        with pytest.raises(hetps.HetpsError, match="conjugate or negative view"):
            comm.all_reduce(x, out=x)
    assert z.tolist() == [1 + 2j, 3 - 4j]


@pytest.mark.parametrize("kind", [np.str_, lambda text: enum.StrEnum("Choice", [text])(text)])
def test_any_kind_of_string_is_the_same_as_a_str(comm, kind):
    text, x = kind if comm.rank else str, np.full(3, comm.rank, np.int16)
    for algorithm in ("auto", "ring"):
        assert (comm.all_reduce(x, text("max"), algorithm=text(algorithm)) == comm.size - 1).all()
    nbytes = (np.int64 if comm.rank else int)(99)
    found = comm.all_reduce_many({text("a"): x, "b": -x}, text("min"), bucket_bytes=nbytes)
    assert (found["a"][0], found["b"][0]) == (0, 1 - comm.size)
    assert comm.split(text("red")).size == comm.size
