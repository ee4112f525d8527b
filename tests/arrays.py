"""Arrays of every kind, and what NumPy says each collective should make of them."""

import functools

import ml_dtypes
import numpy as np
from hypothesis import Phase, settings

from hetps._comm.algorithms.collective import COLLECTIVES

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
GPU_CASES = [(op, dtype) for op, dtype in CASES if dtype not in (np.longdouble, ">f4")]
LAYOUTS = {
    "plain": np.copy,
    "fortran": lambda x: np.array(x, order="F"),
    "strided": lambda x: np.stack([x, x], axis=-1, dtype=x.dtype)[..., 0],
    "reversed": lambda x: np.flip(np.flip(x).copy()) if x.ndim else x.copy(),
    "unaligned": lambda x: np.frombuffer(bytearray(b"?" + x.tobytes()), x.dtype, x.size, 1).reshape(
        x.shape
    ),
}


def inputs(shapes, dtype):
    """One array per rank, of whole numbers, so that every order of reduction gives the same."""
    shapes = tuple(tuple(np.atleast_1d(shape).tolist()) for shape in shapes)
    return [numbers.astype(dtype) for numbers in _whole_numbers(shapes)]


@functools.lru_cache(8)
def _whole_numbers(shapes):
    random = np.random.default_rng(1)
    return [np.asarray(random.integers(-2, 3, shape, np.int8)) for shape in shapes]


def examples(on_two_ranks, ranks):
    """Hypothesis's settings for a test that all ranks run. Each draws every example anew.

    There is no shrinking: a rank that tried other examples would lose step with the rest.
    """
    return settings(max_examples=-(-2 * on_two_ranks // ranks), phases=[Phase.generate])


def outcome(name, arrays, rank, op="sum", root=0, split_axis=0, concat_axis=0):
    ranks, dtype = len(arrays), arrays[0].dtype
    if "scan" in name:
        arrays = arrays[: rank + (name == "scan")]
        return outcome("all_reduce", arrays, rank, op) if arrays else None
    if "reduce" in name:
        whole = np.asarray(functools.reduce(UFUNCS[op], arrays))
        if op in LOGIC:
            whole = whole.astype(bool)
        if op == "mean":
            whole = whole.astype(np.float32 if dtype.itemsize == 2 else dtype) / ranks
    elif name == "all_to_all":
        pieces = [np.array_split(array, ranks, split_axis)[rank] for array in arrays]
        whole = np.concatenate(pieces, concat_axis)
    else:
        whole = np.concatenate(arrays) if "gather" in name else arrays[root]
    if name in ("reduce", "gather") and rank != root:
        return None
    return np.asarray(np.array_split(whole, ranks)[rank] if "scatter" in name else whole).astype(
        dtype
    )


def call(comm, name, x, op="sum", root=0, **keywords):
    kind = COLLECTIVES[name]
    keywords |= ({"op": op} if kind.reduces else {}) | ({"root": root} if kind.rooted else {})
    return getattr(comm, name)(x, **keywords)


def assert_same(result, expected):
    if expected is None:
        assert result is None
    else:
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert (result == expected).all()
