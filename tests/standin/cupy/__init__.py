"""A stand-in for as much of CuPy as hetps uses, and stricter than the real one.

Nothing converts to or from NumPy by itself, fresh memory holds garbage, and a stream does its work
only once something waits for it. So a missing event gives wrong numbers every time. Every public
name here is checked against the real CuPy by test_cuda_build.py.
"""

import os
from types import SimpleNamespace

import numpy as np

from cupy import cuda
from cupy._kernels import RawModule

__all__ = [
    "RawModule",
    "asarray",
    "cuda",
    "empty",
    "from_dlpack",
    "get_default_memory_pool",
    "ndarray",
]
__version__ = "14.0.0"

_GARBAGE = 0x5A
_COMPUTED = (np.concatenate, np.zeros_like)


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, shape, dtype=float, memptr=None):
        self._values, self.device = np.ndarray(shape, dtype, memptr.mem._bytes), cuda.Device()
        self._allocation = self.data.ptr

    shape, strides, dtype, size, ndim, nbytes, itemsize = (
        property(lambda self, name=name: getattr(self._values, name))
        for name in ("shape", "strides", "dtype", "size", "ndim", "nbytes", "itemsize")
    )
    flags = property(lambda self: SimpleNamespace(c_contiguous=self._values.flags.c_contiguous))
    data = property(lambda self: SimpleNamespace(ptr=self._values.ctypes.data))
    T = property(lambda self: self._view(self._values.T))

    @property
    def __cuda_array_interface__(self):
        """Hidden unless MPI is said to be CUDA-aware: any other would crash on it."""
        if os.environ.get("HETPS_CUDA_AWARE_MPI") != "1":
            raise AttributeError("this MPI takes no GPU buffers")
        return self._values.__array_interface__

    def __array__(self, *arguments, **keywords):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, out=None):
        assert method == "__call__"
        return _queue(ufunc, *inputs, out=out and out[0])

    def __array_function__(self, function, types, arguments, keywords):
        if function is np.may_share_memory:
            # CuPy looks at the bounds only if the two allocations begin at the same address.
            a, b = arguments
            return a._allocation == b._allocation and function(*_raw(arguments))
        if function is np.moveaxis:
            return self._view(function(*_raw(arguments)))
        return _queue(function, *arguments, **keywords) if function in _COMPUTED else NotImplemented

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, ndarray | np.ndarray) for part in parts):
            return _queue(np.ndarray.__getitem__, self, index)
        return self._view(self._values[parts if ... in parts else (*parts, ...)])

    def __setitem__(self, index, value):
        _check_device([self, index, value])
        target, index, value = _raw([self, index, value])
        cuda.get_current_stream()._work.append(lambda: target.__setitem__(index, value))

    def reshape(self, *shape):
        reshaped = self._values.reshape(*shape)
        if self.size and not np.may_share_memory(reshaped, self._values):
            return self.copy().reshape(*shape)
        return self._view(reshaped)

    def ravel(self):
        return self.reshape(-1)

    def swapaxes(self, axis1, axis2):
        return self._view(self._values.swapaxes(axis1, axis2))

    def view(self, dtype=None):
        return self._view(self._values.view(dtype))

    def copy(self):
        return _queue(np.ndarray.copy, self)

    def astype(self, dtype, copy=True):
        return _queue(np.ndarray.astype, self, dtype) if copy or dtype != self.dtype else self

    def fill(self, value):
        self[...] = value

    def sum(self, axis=None, out=None, keepdims=False):
        return _queue(np.sum, self, axis=axis, out=out, keepdims=keepdims)

    def max(self, axis=None, keepdims=False):
        return _queue(np.max, self, axis=axis, keepdims=keepdims)

    def all(self):
        return _queue(np.all, self)

    def get(self):
        cuda.get_current_stream().synchronize()
        return self._values.copy()

    def _view(self, values):
        view = _wrap(values, self.device)
        view._allocation = self._allocation
        return view


def _wrap(values, device):
    array = object.__new__(ndarray)
    array._values, array.device, array._allocation = values, device, values.ctypes.data
    return array


def _raw(value, convert=lambda values: values):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, list | tuple):
        return type(value)(_raw(each, convert) for each in value)
    return convert(value._values) if isinstance(value, ndarray) else value


def _check_device(value):
    if isinstance(value, ndarray) and value.device.id != cuda.Device().id:
        raise ValueError("the array is not on the current device")
    for each in value if isinstance(value, list | tuple) else ():
        _check_device(each)


def _queue(function, *arguments, out=None, **keywords):
    """Finds the result's form by a trial on zeros, and leaves the real work for later."""
    _check_device([arguments, out])
    with np.errstate(all="ignore"):
        trial = np.asarray(function(*_raw(arguments, np.zeros_like), **keywords))
    out = empty(trial.shape, trial.dtype) if out is None else out
    target, sources = _raw([out, arguments])
    cuda.get_current_stream()._work.append(
        lambda: np.copyto(target, function(*sources, **keywords))
    )
    return out


def empty(shape, dtype=float):
    values = np.empty(shape, dtype)
    if values.dtype.kind == "V" and np.lib.NumpyVersion(np.__version__) < "2.1.2":
        raise ValueError(f"Unsupported dtype {values.dtype}")
    if values.nbytes > int(os.environ.get("STANDIN_LARGEST_ARRAY", 2**40)):
        raise MemoryError(f"Out of memory allocating {values.nbytes:,} bytes")
    values.reshape(-1).view(np.uint8).fill(_GARBAGE)
    return _wrap(values, cuda.Device())


def asarray(a):
    if isinstance(a, ndarray):
        return a
    if not isinstance(a, np.ndarray):
        return from_dlpack(a)
    array, values = empty(a.shape, a.dtype), a.copy()
    cuda.get_current_stream()._work.append(lambda: np.copyto(array._values, values))
    return array


def get_default_memory_pool():
    return SimpleNamespace(used_bytes=lambda: 0)


def from_dlpack(array):
    """Each import is an allocation of its own, which begins at its first element."""
    return _wrap(array._standin_array._values, array._standin_array.device)
