"""The CUDA kernels of the reductions. All take flat arrays, and queue on the current stream."""

import functools
from collections.abc import Iterator
from importlib import resources
from typing import Any

import numpy as np

from hetps._core.devices import Array, dtype_name
from hetps._core.devices.cuda import load_cupy

OPTIONS = ("--std=c++17", "--fmad=false")  # A fused multiply and add would round differently.

_THREADS, _MOST_BLOCKS, _BYTES_PER_THREAD = 256, 1 << 16, 16
_WIDTHS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_SIGNED = {f"int{bits}": f"signed {name}" for bits, name in _WIDTHS.items()}
_UNSIGNED = {f"uint{bits}": f"unsigned {name}" for bits, name in _WIDTHS.items()}
_INTEGERS = {"bool": "bool"} | _SIGNED | _UNSIGNED
_FLOATS = {"float32": "float", "float64": "double"}
_COMPLEX = {"complex64": "Complex<float>", "complex128": "Complex<double>"}
_16_BIT = {"float16": "__half", "bfloat16": "__nv_bfloat16"}
TYPES = _INTEGERS | _FLOATS | _COMPLEX | _16_BIT
"""The C++ type of each dtype."""


def _definitions() -> Iterator[str]:
    for ops, types in (
        (("add", "multiply"), _INTEGERS | _FLOATS | _COMPLEX),
        (("minimum", "maximum"), _INTEGERS | _FLOATS),
        (("bitwise_or", "bitwise_and", "bitwise_xor"), _INTEGERS),
    ):
        yield from (f"COMBINE({op}_{name}, {op}, {types[name]})" for op in ops for name in types)
    # Between each dtype and those in which it may be combined, and onto itself for a mean.
    pairs = [(name, "bool") for name in TYPES] + [(name, "float32") for name in _16_BIT]
    pairs += [(name, name) for name in _FLOATS | _COMPLEX]
    for a, b in sorted({*pairs, *(pair[::-1] for pair in pairs)}):
        yield f"CONVERT({a}_to_{b}, {TYPES[b]}, {TYPES[a]})"


def header() -> str:
    """The ops and conversions, without any kernel."""
    return (resources.files(__package__) / "kernels.cu").read_text()


def source() -> str:
    return "\n".join([header(), *_definitions()])


def op_name(ufunc: np.ufunc) -> str:
    """The name of its function in kernels.cu."""
    return ufunc.__name__.replace("logical", "bitwise")  # Logical ops work on booleans.


@functools.cache
def _module() -> Any:
    return load_cupy().RawModule(code=source(), options=OPTIONS)


@functools.cache
def _kernel(name: str, device: int) -> Any:
    return _module().get_function(name)


def _launch(name: str, out: Any, *arguments: object) -> None:
    if out.size:
        blocks = min(-(-out.nbytes // (_THREADS * _BYTES_PER_THREAD)), _MOST_BLOCKS)
        _kernel(name, out.device.id)((blocks,), (_THREADS,), (out, *arguments, np.uint64(out.size)))


def combine(ufunc: np.ufunc, a: Array, b: Array, out: Array) -> None:
    _launch(f"{op_name(ufunc)}_{dtype_name(out.dtype)}", out, a, b)


def convert(values: Array, out: Array, divisor: int = 1) -> None:
    if values.dtype == out.dtype and divisor == 1:
        out[...] = values
    else:
        name = f"{dtype_name(values.dtype)}_to_{dtype_name(out.dtype)}"
        _launch(name, out, values, np.int32(divisor))
