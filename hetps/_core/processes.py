"""Calls into the operating system: stop signals, child processes and the host's memory."""

import ctypes
import mmap
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class ResidentMemory(NamedTuple):
    """The bytes that a process has in RAM: its own, and those of mapped files."""

    anonymous: int
    mapped: int


def resident_memory() -> ResidentMemory:
    """This process's. Raises `OSError` where there is no /proc."""
    _, resident, mapped, *_ = map(int, os.pread(_statm(), 256, 0).split())
    return ResidentMemory((resident - mapped) * mmap.PAGESIZE, mapped * mmap.PAGESIZE)


@cache
def _statm() -> int:
    """It stays open, since opening it takes longer than a small layer does."""
    return os.open("/proc/self/statm", os.O_RDONLY)


os.register_at_fork(after_in_child=_statm.cache_clear)  # Or a child would read its parent's.


def keep_freed_memory() -> None:
    """Stops glibc from returning freed memory, which each step would fault in again."""
    if sys.platform == "linux" and not any(name.startswith("MALLOC_") for name in os.environ):
        set_option = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: None)
        set_option(_M_MMAP_THRESHOLD, 1 << 30)
        set_option(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Has glibc return all memory that is free now."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def end_with_parent(number: int = signal.SIGTERM) -> None:
    """Has Linux send this process the signal `number` when its parent dies, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


@contextmanager
def exit_as_error() -> Iterator[None]:
    """Turns a `sys.exit` in the user's code into an exception.

    Otherwise it would end one rank without a traceback, perhaps with status 0.
    """
    try:
        yield
    except SystemExit as stop:
        error = RuntimeError(f"sys.exit({stop.code!r}) was called in the middle of the job")
        error.__notes__ = getattr(stop, "__notes__", [])
        raise error.with_traceback(stop.__traceback__) from None


def is_out_of_memory(error: BaseException) -> bool:
    """Whether NumPy, CuPy or PyTorch raised `error` for lack of memory.

    PyTorch has an exception type for GPUs, but only a message for CPUs.
    """
    torch = sys.modules.get("torch")
    kinds = (MemoryError, torch.cuda.OutOfMemoryError) if torch else MemoryError
    return isinstance(error, kinds) or "DefaultCPUAllocator: can't allocate" in str(error)


def host_memory() -> int:
    """The host's physical memory, in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def usable_memory() -> int:
    """The host's memory in bytes, or the container's limit if that is less."""
    with suppress(OSError, ValueError):
        return min(host_memory(), int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return host_memory()
