"""Finds arrays that share memory, by comparing their addresses.

CuPy's own `may_share_memory` compares allocations, and two DLPack imports of one tensor have none
in common.
"""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from hetps._core.devices.cuda import device_of
from hetps._core.devices.host import Array, address, on_gpu

_MOST_WORK = 100_000  # For NumPy's exact test, whose time can grow exponentially with the axes.


def overlap(a: Array, b: Array) -> bool:
    """Whether two contiguous arrays have a byte in common."""
    if not (on_gpu(a) or on_gpu(b)):
        return np.may_share_memory(a, b)
    if not (a.size and b.size) or device_of(a) is not device_of(b):
        return False
    return -b.nbytes < address(b) - address(a) < a.nbytes


def overlapping_pairs(arrays: Sequence[Array]) -> Iterator[tuple[int, int]]:
    """The indices, lower first, of arrays of any strides that have a byte in common."""
    places = [_addresses(array) for array in arrays]
    bounds = sorted((*byte_bounds(place), n) for n, place in enumerate(places) if place.size)
    reaching: list[tuple[int, int]] = []
    for start, stop, n in bounds:
        reaching = [(end, other) for end, other in reaching if end > start]
        for _, other in reaching:
            if device_of(arrays[n]) is device_of(arrays[other]) and _meet(places[n], places[other]):
                yield min(n, other), max(n, other)
        reaching.append((stop, n))


def overlaps_itself(array: Array) -> bool:
    """Whether elements may share memory, as after `expand` or `unfold`. Never true of a slice."""
    if array.flags.c_contiguous or not array.size:
        return False
    extent = array.itemsize
    for step, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and step < extent:
            return True
        extent += step * (length - 1)
    return False


def view_key(array: Array) -> object:
    """A key that is equal for arrays whose elements all have the same addresses."""
    steps = tuple(step for step, n in zip(array.strides, array.shape, strict=True) if n > 1)
    return device_of(array), address(array), array.dtype, array.shape, steps


def _meet(a: Array, b: Array) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(array: Array) -> Array:
    """A NumPy array with the same addresses. That of a GPU array must never be read."""
    if not on_gpu(array):
        return array
    interface = {
        "version": 3,
        "data": (address(array), True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)) if array.size else np.empty(0)
