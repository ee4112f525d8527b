"""A CUDA device, through CuPy."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from hetps._core.devices.host import (
    HOST,
    META,
    Array,
    Device,
    ScalarFuture,
    address,
    on_gpu,
    to_host,
)
from hetps._core.devices.meta import MetaArray
from hetps._core.devices.wheels import advice
from hetps._core.errors import InputError, count

T = TypeVar("T")

_OLDEST_CUPY = 14
_SUCCESS, _NOT_READY = 0, 600  # Of cudaError_t.
_MPS_ENABLED = 133  # Of cudaDeviceAttr. CuPy has no name for it.
_MPS_ENABLED_SINCE = 12030


@functools.cache
def load_cupy() -> Any:
    """Imports CuPy, or raises `InputError` with advice on which wheel to install."""
    try:
        import cupy
    except ImportError as error:
        reason = " ".join(str(error).replace("=", "").split())[:200]
        raise InputError(f"GPUs need CuPy ({reason}); {advice()}.") from None
    if int(cupy.__version__.split(".")[0]) < _OLDEST_CUPY:
        raise InputError(f"CuPy {cupy.__version__} is older than {_OLDEST_CUPY}; {advice()}.")
    return cupy


def count_gpus() -> int:
    """The number of visible GPUs. If there is none, raises `InputError` with the cause."""
    runtime = load_cupy().cuda.runtime
    try:
        if found := runtime.getDeviceCount():
            return int(found)
        reason = "it counts none"
    except runtime.CUDARuntimeError as error:
        reason = str(error)
    driver, built = runtime.driverGetVersion(), runtime.runtimeGetVersion()
    if not driver:
        raise InputError(
            "there is no NVIDIA driver here. Run on a host with a GPU; in a container, pass "
            "--gpus all (Docker) or --nv (Apptainer)."
        )
    if driver // 1000 < built // 1000:
        raise InputError(
            f"this CuPy is for CUDA {built // 1000}, but the driver has CUDA {driver // 1000}; "
            f"upgrade the driver, or remove CuPy and install hetps[cuda{driver // 1000}], with any "
            "PyTorch built for that version too."
        )
    raise InputError(f"CUDA finds no GPU ({reason}). {_visible()}")


def _visible() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    setting = "" if visible is None else f"CUDA_VISIBLE_DEVICES is {visible!r}. "
    return f"{setting}Check nvidia-smi, and the GPUs that the job asked its scheduler for."


class Gpu(Device):
    """One CUDA device: its memory, streams and events. Get it from `gpu`."""

    def __init__(self, index: int) -> None:
        self.cupy, self.index, self.name = load_cupy(), index, f"cuda:{index}"
        properties = self.cupy.cuda.runtime.getDeviceProperties(index)
        self.model: str = properties["name"].decode()
        self.memory: int = properties["totalGlobalMem"]
        self.multiprocessors: int = properties["multiProcessorCount"]
        self.bus: str = self.cupy.cuda.runtime.deviceGetPCIBusId(index)
        # An index means nothing to another process. CuPy cuts a UUID short at a zero byte.
        self.identity = f"{properties['uuid'].hex()} {self.bus}"

    @property
    def has_mps(self) -> bool:
        """Whether the Multi-Process Service lets kernels of several processes run at once."""
        runtime = self.cupy.cuda.runtime
        is_known = (
            min(runtime.driverGetVersion(), runtime.runtimeGetVersion()) >= _MPS_ENABLED_SINCE
        )
        return is_known and bool(runtime.deviceGetAttribute(_MPS_ENABLED, self.index))

    def current(self) -> AbstractContextManager[object]:
        return cast(AbstractContextManager[object], self.cupy.cuda.Device(self.index))

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        with self.current():
            return cast(Array, self.cupy.empty(shape, dtype))

    def lease(self, size: int, dtype: DTypeLike) -> Array:
        return self.empty(size, dtype)  # CuPy has its own pool.

    def put(self, array: Array) -> Array:
        with self.current():
            return cast(Array, self.cupy.asarray(array))

    def read(self, number: Array) -> ScalarFuture:
        room = self.pinned(number.nbytes).view(number.dtype)
        copied = self.copy(room, number, self.cupy.cuda.get_current_stream())

        def wait(source: Array = number) -> float:  # The default keeps the source alive.
            copied.synchronize()
            return float(room[0])

        return ScalarFuture(lambda: self.reached(copied), wait)

    def finish(self) -> None:
        with self.current():
            self.cupy.cuda.get_current_stream().synchronize()

    def hand_over(self) -> None:
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            with self.current():
                ours = self.cupy.cuda.get_current_stream().ptr
                if torch.cuda.current_stream(self.index).cuda_stream != ours:
                    torch.from_dlpack(self.empty(1, np.uint8))  # DLPack orders the two streams.

    def used(self) -> int:
        torch = sys.modules.get("torch")
        theirs = (
            torch.cuda.memory_allocated(self.index) if torch and torch.cuda.is_initialized() else 0
        )
        with self.current():
            return int(self.cupy.get_default_memory_pool().used_bytes() + theirs)

    def pinned(self, nbytes: int) -> Array:
        """Host memory that a GPU can copy to and from while the host does something else."""
        return np.frombuffer(self.cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    def side_stream(self, urgent: bool = False) -> Any:
        """A new stream that does not synchronize with the default one.

        The blocks of an `urgent` one's kernels are scheduled before those of other streams.
        """
        return self.cupy.cuda.Stream(non_blocking=True, priority=-1 if urgent else 0)

    def mark(self, stream: Any = None, timed: bool = False) -> Any:
        """Records an event on `stream`, or on the current stream."""
        event = self.cupy.cuda.Event(disable_timing=not timed)
        event.record(stream)
        return event

    def between(self, start: Any, end: Any) -> float:
        """The seconds from one timed event to another. Both have completed."""
        return float(self.cupy.cuda.get_elapsed_time(start, end)) / 1e3

    def timed(self, work: Callable[[], T], clock: Callable[[], float]) -> tuple[T, float]:
        start, result, end = self.mark(timed=True), work(), self.mark(timed=True)
        end.synchronize()
        return result, self.between(start, end)

    def reached(self, event: Any) -> bool:
        """Whether an event has completed. Unlike CuPy's `done`, it raises a device's error."""
        runtime = self.cupy.cuda.runtime
        status: int = runtime.eventQuery(event.ptr)
        if status not in (_SUCCESS, _NOT_READY):
            raise runtime.CUDARuntimeError(status)
        return status == _SUCCESS

    def copy(self, target: Array, source: Array, stream: Any) -> Any:
        """Starts a copy between any two contiguous arrays. Keep both until the event is done."""
        runtime = self.cupy.cuda.runtime
        runtime.memcpyAsync(
            address(target), address(source), source.nbytes, runtime.memcpyDefault, stream.ptr
        )
        return self.mark(stream)


def gpu(index: int | None = None) -> Gpu:
    """The GPU with that index, or this thread's current one."""
    visible = count_gpus()
    if index is not None and index >= visible:
        raise InputError(f"there is no cuda:{index}, only {count(visible, 'GPU')}. {_visible()}")
    return _gpu(load_cupy().cuda.runtime.getDevice() if index is None else index)


_gpu = functools.cache(Gpu)


def device_of(array: Array) -> Device:
    if on_gpu(array):
        return _gpu(cast(Any, array).device.id)
    return META if isinstance(array, MetaArray) else HOST


def moved_to(device: Device, array: Array) -> Array:
    """The array itself if it is on `device`, and else a copy there, by way of the host."""
    return array if device_of(array) is device else device.put(to_host(array))


def current_streams() -> Callable[[], AbstractContextManager[None]]:
    """Captures this thread's GPU and streams, as a context that another thread can enter."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    scopes: list[Any] = []
    if torch and torch.cuda.is_initialized():
        scopes.append(torch.cuda.stream(torch.cuda.current_stream()))
    if cupy:
        with suppress(cupy.cuda.runtime.CUDARuntimeError):  # There may be no GPU at all.
            scopes += [cupy.cuda.Device(), cupy.cuda.get_current_stream()]

    @contextmanager
    def enter() -> Iterator[None]:
        with ExitStack() as stack:
            for scope in scopes:
                stack.enter_context(scope)
            yield

    return enter
