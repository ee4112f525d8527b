"""Zero-copy conversions between the user's arrays or tensors and NumPy's or CuPy's."""

import sys
from typing import Any, cast

import numpy as np

from hetps._core.devices.cuda import load_cupy
from hetps._core.devices.dtypes import dtype_named, is_float
from hetps._core.devices.host import Array, on_gpu
from hetps._core.errors import HetpsError

_DLPACK_CUDA = (2, 13)  # Device memory, and managed memory.


def is_tensor(value: object) -> bool:
    # Whoever holds a tensor has imported PyTorch already.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def view(value: Any, for_writing: bool = False) -> Array:
    """A NumPy or CuPy array on the memory of `value`, ordered after its pending GPU work.

    A conjugate or negative view of a tensor has other values than its memory, so it is copied.
    """
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
    elif is_tensor(value):
        array = _view_tensor(value, for_writing)
    elif (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        array = value
    elif hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _DLPACK_CUDA:
        array = load_cupy().from_dlpack(value)
    elif hasattr(value, "__cuda_array_interface__"):
        array = load_cupy().asarray(value)
    else:
        raise HetpsError(
            f"expected a NumPy or CuPy array or a PyTorch tensor, not {type(value).__name__}; "
            "convert it with numpy.asarray"
        )
    if array.dtype.kind not in "biufc" and not is_float(array.dtype):
        raise HetpsError(f"dtype {array.dtype} is not numeric or boolean; convert it with astype")
    return array


def _view_tensor(tensor: Any, for_writing: bool) -> Array:
    torch, bits = sys.modules["torch"], tensor.detach()
    if bits.is_conj() or bits.is_neg():
        if for_writing:
            raise HetpsError(
                "out is a conjugate or negative view, which hetps can read but not write; pass "
                "no out, and copy_ the result into it"
            )
        bits = bits.resolve_conj().resolve_neg()
    try:
        if tensor.dtype == torch.bfloat16:
            bits = bits.view(torch.int16)
        array: Array = load_cupy().from_dlpack(bits) if bits.is_cuda else bits.numpy()
    except (TypeError, RuntimeError, BufferError) as error:
        raise HetpsError(f"a tensor must be dense, and on the CPU or CUDA: {error}") from None
    return array.view(dtype_named("bfloat16")) if tensor.dtype == torch.bfloat16 else array


def as_tensor(array: Array) -> Any:
    """A PyTorch tensor on the memory of `array`."""
    import torch

    wrap = cast(Any, torch).from_dlpack if on_gpu(array) else torch.from_numpy
    if array.dtype.kind == "V":
        return wrap(array.view(np.int16)).view(torch.bfloat16)
    return wrap(array)


def as_real(array: Array) -> Array:
    """A view of a flat array in which each complex number is two real ones."""
    return array.view(array.real.dtype) if array.dtype.kind == "c" else array


def as_bytes(array: Array) -> Array:
    """A flat uint8 view of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)
