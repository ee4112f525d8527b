"""Keeps the pages of large memory-mapped files from piling up in this process's resident memory.

Weights that lie in a file can be read layer by layer, but Linux leaves every page that was touched
mapped until memory is short, and schedulers count it. A thread unmaps them now and then. They stay
in the page cache, so no data is lost and none is read from the disk twice.
"""

import ctypes
import mmap
import os
import re
import threading
import time
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from hetps._core.devices.host import Array
from hetps._core.processes import resident_memory

LARGE_BYTES = 256 << 20
"""A model with more weights than this is kept in files by the ranks that do not train all of it."""

PAGE = mmap.PAGESIZE

_MOST_BYTES, _LOOK_SECONDS = 48 << 20, 0.01
_MAPPING = re.compile(r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+).*?^Anonymous: +(\d+)", re.M | re.S)

_spans: dict[int, int] = {}
"""The length of each watched mapping, by its start."""
_lock = threading.RLock()
_thread: threading.Thread | None = None
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def watch(start: int, length: int, owner: object, unmap: Callable[[], object] = tuple) -> None:
    """Watches a shared or unchanged mapping, which must last as long as `owner` does."""
    global _thread
    with _lock:
        _spans[start] = length
        weakref.finalize(owner, _forget, start, unmap).atexit = False
        if not _thread and Path("/proc/self/statm").exists():
            (_thread := threading.Thread(target=_run, name="hetps pages", daemon=True)).start()


def map_file(descriptor: int, nbytes: int) -> Array:
    """A watched, shared mapping. Python's own would hold a descriptor, and a process has few."""
    libc, size = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(nbytes)
    libc.mmap.restype, access = ctypes.c_ssize_t, mmap.PROT_READ | mmap.PROT_WRITE
    start = libc.mmap(None, size, access, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))
    if start == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_char * nbytes).from_address(start)
    watch(start, nbytes, memory, lambda: libc.munmap(ctypes.c_void_p(start), size))
    return np.frombuffer(memoryview(memory), np.uint8)


def unchanged_files(addresses: Iterable[int]) -> dict[int, range]:
    """For those of `addresses` that lie in a mapped file with no page written to, its mapping."""
    found, ordered = dict[int, range](), sorted(addresses)
    with suppress(OSError):
        for start, stop, inode, changed in _MAPPING.findall(Path("/proc/self/smaps").read_text()):
            span = range(int(start, 16), int(stop, 16))
            if int(inode) and not int(changed):
                inside = ordered[bisect_left(ordered, span.start) : bisect_left(ordered, span.stop)]
                found |= dict.fromkeys(inside, span)
    return found


def _forget(start: int, unmap: Callable[[], object]) -> None:
    with _lock:
        _spans.pop(start, None)
        unmap()


def _run() -> None:
    madvise, least = ctypes.CDLL(None).madvise, 0
    while True:
        time.sleep(_LOOK_SECONDS)
        if resident_memory().mapped > least + _MOST_BYTES:
            with _lock:
                for start in list(_spans):
                    if length := _spans.get(start):
                        madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
            least = resident_memory().mapped
        least = min(least, resident_memory().mapped)
