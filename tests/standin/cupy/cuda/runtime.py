"""Eight GPUs, or those in CUDA_VISIBLE_DEVICES, under the driver version in STANDIN_DRIVER."""

import ctypes
import mmap
import os
import tempfile
from pathlib import Path

import numpy as np

import cupy

memcpyDefault = 4

_allocated, _opened = {}, {}
_ERRORS = {
    2: "cudaErrorMemoryAllocation",
    35: "cudaErrorInsufficientDriver",
    100: "cudaErrorNoDevice",
    217: "cudaErrorPeerAccessUnsupported",
    600: "cudaErrorNotReady",
    700: "cudaErrorIllegalAddress",
}
_fault = 0  # A test sets it. From then on, as on a device that has failed, no work gets done.


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(_ERRORS[status])
        self.status = status


def _visible():
    return [
        int(n) for n in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",") if n
    ]


def driverGetVersion():
    return int(os.environ.get("STANDIN_DRIVER", 13000))


def runtimeGetVersion():
    return 13000


def getDeviceCount():
    if driverGetVersion() < runtimeGetVersion():
        raise CUDARuntimeError(35)
    if not _visible():
        raise CUDARuntimeError(100)
    return len(_visible())


def getDevice():
    getDeviceCount()
    return cupy.cuda.Device().id


def getDeviceProperties(device):
    number = _visible()[device]
    name = b"stand-in" + b" mark 2" * (number >= 6)
    sizes = {"totalGlobalMem": 1 << 30, "multiProcessorCount": 4}
    return {"name": name, "uuid": bytes([1 + number] * 16), **sizes}


def deviceGetAttribute(attrib, device):
    assert attrib == 133
    return int(os.environ.get("STANDIN_MPS", 0))


def deviceGetPCIBusId(device):
    return f"0000:{_visible()[device]:02X}:00.0"


def eventQuery(event):
    """A status, never an exception."""
    return _fault or (0 if cupy.cuda._events[event]._poll() else 600)


def memcpyAsync(dst, src, size, kind, stream):
    """It keeps no reference: a buffer that is let go of too early is read after its end."""
    cupy.cuda._streams[stream]._work.append(lambda: ctypes.memmove(dst, src, size))


def malloc(size):
    """Only its first page holds garbage, so that the rest need not be touched."""
    if os.environ.get("STANDIN_FULL"):
        raise CUDARuntimeError(2)
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(size)
    memory = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
    memory[:4096] = 0x5A
    _allocated[memory.ctypes.data] = file, memory
    return memory.ctypes.data


def free(ptr):
    _allocated.pop(ptr)[0].close()


def ipcGetMemHandle(devPtr):
    return f"/proc/{os.getpid()}/fd/{_allocated[devPtr][0].fileno()}".encode()


def ipcOpenMemHandle(handle):
    if os.environ.get("STANDIN_NO_PEER_ACCESS") or f"/{os.getpid()}/" in handle.decode():
        raise CUDARuntimeError(217)
    with Path(handle.decode()).open("r+b") as file:
        memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
    _opened[memory.ctypes.data] = memory
    return memory.ctypes.data


def ipcCloseMemHandle(devPtr):
    del _opened[devPtr]
