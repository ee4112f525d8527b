import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI

import hetps

from arrays import CASES, ORDER, inputs, outcome

ALGORITHMS = ["auto", "ring", "doubling", "mpi"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_op_and_dtype_equals_numpy(comm, algorithm):
    for op, dtype in CASES:
        arrays = inputs([(3, 67)] * comm.size, dtype)
        result = comm.all_reduce(arrays[comm.rank], op, algorithm=algorithm)
        assert result.dtype == np.dtype(dtype)
        assert (result == outcome("all_reduce", arrays, comm.rank, op)).all(), (op, dtype)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("op", ["sum", "prod", "mean", "max"])
def test_every_16_bit_float_rounds_as_in_numpy(comm, dtype, op):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    arrays = [np.random.default_rng(rank).permutation(every) for rank in range(comm.size)]
    if "messages" in repr(comm):  # These are not combined in rank order, so two must decide.
        arrays[2:] = [np.full_like(every, {"prod": 1, "max": -np.inf}.get(op, 0))] * (comm.size - 2)
    with np.errstate(all="ignore"):
        single = outcome("all_reduce", [array.astype(np.float32) for array in arrays], 0, op)
        result = comm.all_reduce(arrays[comm.rank], op, algorithm="direct").astype(np.float32)
        np.testing.assert_array_equal(result, single.astype(dtype).astype(np.float32))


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
