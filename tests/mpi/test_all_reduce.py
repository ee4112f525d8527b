import functools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from mpi4py import MPI

import hetps

ALGORITHMS = ["auto", "ring"]
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.longdouble, ">f4"]
INTEGERS = [bool, "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
ARITHMETIC = {"sum": np.add, "prod": np.multiply}
ORDER = {"min": np.minimum, "max": np.maximum}
LOGIC = {"lor": np.logical_or, "land": np.logical_and, "lxor": np.logical_xor}
BITS = {"bor": np.bitwise_or, "band": np.bitwise_and, "bxor": np.bitwise_xor}
UFUNCS = ARITHMETIC | ORDER | LOGIC | BITS | {"mean": np.add}
CASES = [
    *((op, dtype) for dtype in FLOATS for op in [*ARITHMETIC, *ORDER, *LOGIC, "mean"]),
    *((op, dtype) for dtype in INTEGERS for op in [*ARITHMETIC, *ORDER, *LOGIC, *BITS]),
    *((op, dtype) for dtype in ["c8", "c16"] for op in [*ARITHMETIC, "mean"]),
]
LAYOUTS = {
    "plain": np.copy,
    "fortran": lambda x: np.array(x, order="F"),
    "strided": lambda x: np.stack([x, x], axis=-1, dtype=x.dtype)[..., 0],
    "reversed": lambda x: np.flip(np.flip(x).copy()) if x.ndim else x.copy(),
    "unaligned": lambda x: np.frombuffer(bytearray(b"?" + x.tobytes()), x.dtype, x.size, 1).reshape(
        x.shape
    ),
}


def inputs(size, shape, dtype):
    """Whole numbers, so that every order of reduction gives the same result."""
    values = np.random.default_rng(1).integers(-2, 3, (size, *shape)).astype(dtype)
    return [values[rank, ...] for rank in range(size)]


def expected(arrays, op):
    result = functools.reduce(UFUNCS[op], arrays)
    return np.asarray(
        result / np.array(len(arrays), result.dtype) if op == "mean" else result
    ).astype(arrays[0].dtype)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_op_and_dtype_equals_numpy(comm, algorithm):
    for op, dtype in CASES:
        arrays = inputs(comm.size, (3, 67), dtype)
        result = comm.all_reduce(arrays[comm.rank], op, algorithm=algorithm)
        assert result.dtype == np.dtype(dtype)
        assert (result == expected(arrays, op)).all(), (op, dtype)


@settings(max_examples=120, phases=[Phase.generate])
@given(
    case=st.sampled_from(CASES),
    shape=st.lists(st.sampled_from([0, 1, 2, 13, 41]), max_size=3).map(tuple),
    algorithm=st.sampled_from(ALGORITHMS),
    # Each rank takes its own entry: the layout is no part of what they must agree on.
    layouts=st.lists(
        st.tuples(st.sampled_from(list(LAYOUTS)), st.sampled_from([None, "x", *LAYOUTS])),
        min_size=3,
        max_size=3,
    ),
)
def test_any_shape_and_layout_equals_numpy(comm, case, shape, algorithm, layouts):
    (op, dtype), (layout, target) = case, layouts[comm.rank % 3]
    arrays = inputs(comm.size, shape, dtype)
    x = LAYOUTS[layout](arrays[comm.rank])
    out = x if target == "x" else target and LAYOUTS[target](np.ones(shape, dtype))
    result = comm.all_reduce(x, op, out=out, algorithm=algorithm)
    assert (result.shape, result.dtype) == (shape, x.dtype)
    assert (result == expected(arrays, op)).all()
    assert out is None or result is out
    assert out is x or (x == arrays[comm.rank]).all()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("size", [6, 7, 1025, 16_384, 32_769, 1_300_021])
def test_floats_agree_with_mpi_and_have_the_same_bits_everywhere(comm, algorithm, size):
    x = np.random.default_rng(comm.rank).normal(size=size)
    theirs, ours = np.empty_like(x), comm.all_reduce(x, algorithm=algorithm)
    MPI.COMM_WORLD.Allreduce(x, theirs)
    np.testing.assert_allclose(ours, theirs, atol=1e-12)
    assert comm.all_reduce(x, out=x, algorithm=algorithm).tobytes() == ours.tobytes()
    MPI.COMM_WORLD.Bcast(x)
    assert x.tobytes() == ours.tobytes()


def test_memory_outside_a_view_is_untouched_and_views_may_overlap(comm):
    whole = np.arange(40_000.0)
    comm.all_reduce(whole[::2], out=whole[::2])
    assert (whole[1::2] == np.arange(1, 40_000, 2)).all()
    before = whole.copy()
    comm.all_reduce(whole[:-1], out=whole[1:])
    assert (whole[1:] == comm.size * before[:-1]).all()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_16_bit_floats_accumulate_in_float32(comm, algorithm):
    large = np.full(5, 60_000, np.float16)
    assert (comm.all_reduce(large, "mean", algorithm=algorithm) == large).all()
    x = np.full(5, 1 if comm.rank else 256, ml_dtypes.bfloat16)
    assert (comm.all_reduce(x, algorithm=algorithm) == ml_dtypes.bfloat16(255 + comm.size)).all()


@pytest.mark.parametrize("op", ORDER)
def test_min_and_max_keep_a_nan(comm, op):
    x = np.zeros(100)
    x[comm.rank] = np.nan
    assert np.isnan(comm.all_reduce(x, op)).tolist() == [n < comm.size for n in range(100)]


def test_tensors_come_back_as_tensors(comm):
    torch = pytest.importorskip("torch")
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        x = torch.arange(6).reshape(2, 3).T.to(dtype).requires_grad_(dtype == torch.float32)
        result = comm.all_reduce(x)
        assert result.dtype == dtype
        assert torch.equal(result, x * comm.size)
        assert comm.all_reduce(x, out=x) is x
        assert torch.equal(result, x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.ones(2, int), "op": "mean"}, "truncated"),
        ({"x": np.ones(2), "op": "bxor"}, "not on float64"),
        ({"x": np.ones(2, complex), "op": "max"}, "complex"),
        ({"x": np.ones(2), "op": "summ"}, "Did you mean 'sum'"),
        ({"x": np.ones(2), "op": [MPI.SUM]}, "there is no op"),
        ({"x": np.ones(2), "algorithm": "rign"}, "Did you mean 'ring'"),
        ({"x": [1, 2]}, "not list"),
        ({"x": np.array(["a"])}, "not numeric"),
        ({"x": np.ones(2), "out": np.ones(3)}, "out is float64 with shape"),
        ({"x": np.ones(2), "out": np.ones(2, int)}, "out is int64"),
        ({"x": np.ones(2), "out": np.broadcast_to(1.0, 2)}, "read-only"),
    ],
)
def test_bad_arguments_are_refused(comm, arguments, message):
    with pytest.raises(hetps.HetpsError, match=message):
        comm.all_reduce(**arguments)
    comm.barrier()
