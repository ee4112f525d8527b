"""Arrays on the host (NumPy), on a GPU (CuPy), or without values (`MetaArray`).

NumPy's functions dispatch to CuPy for its arrays, so the arithmetic above this package is the same
code for both. Only allocating an array and moving one need a `Device`. Work on a GPU is queued on
the current stream; only this package and `_comm` use other streams.

A *flat* array is one-dimensional and contiguous. A *lease* is a flat buffer from a device's pool.
"""

from hetps._core.devices.arrays import as_bytes, as_real, as_tensor, is_tensor, view
from hetps._core.devices.cuda import Gpu, device_of, gpu, moved_to
from hetps._core.devices.dtypes import accumulator, dtype_name, dtype_named, is_float
from hetps._core.devices.host import (
    HOST,
    META,
    Array,
    Device,
    ScalarFuture,
    address,
    cache_blocks,
    on_gpu,
    to_host,
)
from hetps._core.devices.meta import MetaArray
from hetps._core.devices.overlap import overlap, overlapping_pairs, overlaps_itself, view_key

__all__ = [
    "HOST",
    "META",
    "Array",
    "Device",
    "Gpu",
    "MetaArray",
    "ScalarFuture",
    "accumulator",
    "address",
    "as_bytes",
    "as_real",
    "as_tensor",
    "cache_blocks",
    "device_of",
    "dtype_name",
    "dtype_named",
    "gpu",
    "is_float",
    "is_tensor",
    "moved_to",
    "on_gpu",
    "overlap",
    "overlapping_pairs",
    "overlaps_itself",
    "to_host",
    "view",
    "view_key",
]
