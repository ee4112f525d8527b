"""Moves arrays off a device to free its memory: to pinned host memory, or to a file."""

import os
import re
import tempfile
import time
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hetps._core.devices import mapped
from hetps._core.devices.arrays import as_bytes
from hetps._core.devices.cuda import Gpu
from hetps._core.devices.host import Array, Device
from hetps._core.errors import HetpsError

AHEAD = 2
"""How many transfers may be in flight in each direction."""

Fetch = Callable[[], Callable[[], Array]]
"""Starts bringing an array back, and returns a function that waits for the array."""

_SHORTEST_FILE = 64 << 10
_PROBES, _PROBE_BYTES = 32, 256 << 10  # Small, since memory is short.


class OffloadStore(ABC):
    """Holds evicted arrays, and transfers them in the background."""

    hidden: float
    """The share of a transfer's time that overlaps with computation."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._pending: deque[Callable[[], object]] = deque()

    @abstractmethod
    def evict(self, flat: Array) -> Fetch:
        """Starts copying `flat` out. It blocks only if `AHEAD` transfers are in flight.

        The caller must not change `flat` afterwards.
        """

    def settle(self, leave: int = 0) -> None:
        """Waits until at most `leave` transfers are in flight."""
        while len(self._pending) > leave:
            self._pending.popleft()()

    def seconds_per_byte(self) -> float:
        """Measures the part of a round trip's time that computation cannot hide."""
        probe = self._device.put(np.ones(_PROBE_BYTES, np.uint8))
        start, fetches = time.perf_counter(), [self.evict(probe) for _ in range(_PROBES)]
        self._flush()
        for fetch in fetches:
            fetch()()
        self.settle()
        return (1 - self.hidden) * (time.perf_counter() - start) / (_PROBES * _PROBE_BYTES)

    def _flush(self) -> None:
        self.settle()


class FileStore(OffloadStore):
    """Offloads host arrays to a temporary file, on a background thread.

    The file has no name, so it disappears with the process, however that ends.
    """

    hidden = 0.0  # The copies take a core that could have computed.

    def __init__(self, device: Device, folder: str | None) -> None:
        super().__init__(device)
        self._folder = folder = folder or default_folder()
        with _on_disk(folder):
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._thread = ThreadPoolExecutor(1)  # One, so that reads and writes keep their order.
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._end = 0

    def evict(self, flat: Array) -> Fetch:
        self.settle(AHEAD - 1)
        size, dtype, room = flat.size, flat.dtype, 1 << (flat.nbytes - 1).bit_length()
        if not self._free[room]:
            self._free[room].append(self._end)
            self._end += room
        offset = self._free[room].pop()
        written = self._thread.submit(self._move, os.pwritev, flat, offset)
        self._pending.append(written.result)

        def fetch() -> Callable[[], Array]:
            back = self._device.empty(size, dtype)
            read = self._thread.submit(self._move, os.preadv, back, offset)
            return lambda: (written.result(), read.result(), back)[-1]

        weakref.finalize(fetch, self._free[room].append, offset).atexit = False
        return fetch

    def _move(self, call: Callable[..., int], flat: Array, offset: int) -> None:
        left = as_bytes(flat)
        with _on_disk(self._folder):
            while len(left) and (moved := call(self._file.fileno(), [left], offset)):
                left, offset = left[moved:], offset + moved

    def _flush(self) -> None:
        """Waits for the disk itself, which sets the speed once memory is short."""
        self.settle()
        with _on_disk(self._folder):
            os.fsync(self._file.fileno())


class PinnedStore(OffloadStore):
    """Offloads GPU arrays to pinned host memory, on a side stream."""

    hidden = 0.9

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._gpu, self._stream = gpu, gpu.side_stream()

    def evict(self, flat: Array) -> Fetch:
        size, dtype, room = flat.size, flat.dtype, self._gpu.pinned(flat.nbytes)
        self._copy(room, flat)

        def fetch() -> Callable[[], Array]:
            copied = self._copy(back := self._gpu.empty(size, dtype), room)
            return lambda: (self._gpu.cupy.cuda.get_current_stream().wait_event(copied), back)[1]

        return fetch

    def _copy(self, target: Array, source: Array) -> Any:
        self.settle(AHEAD - 1)
        self._stream.wait_event(self._gpu.mark())
        copied = self._gpu.copy(target, source, self._stream)
        self._pending.append(lambda: (copied.synchronize(), target, source))  # Keeps both alive.
        return copied


def store_for(device: Device, folder: str | None) -> OffloadStore:
    return PinnedStore(device) if isinstance(device, Gpu) else FileStore(device, folder)


class FileBackedDevice(Device):
    """A host device whose leases are memory-mapped files, so the system can page them out.

    They start as zeros.
    """

    def __init__(self, folder: str | None) -> None:
        super().__init__()
        self._folder = folder or default_folder()

    def lease(self, size: int, dtype: DTypeLike) -> Array:
        if size * np.dtype(dtype).itemsize < _SHORTEST_FILE:
            return np.zeros(size, dtype)
        with _on_disk(self._folder), tempfile.TemporaryFile(dir=self._folder) as file:
            # Reserved now, or a full disk would be a SIGBUS later.
            os.posix_fallocate(file.fileno(), 0, nbytes := size * np.dtype(dtype).itemsize)
            return mapped.map_file(file.fileno(), nbytes).view(dtype)


def default_folder() -> str:
    """The temporary folder, or /var/tmp if that folder is itself in memory."""
    folder = Path(tempfile.gettempdir())
    with suppress(OSError):
        mounts = dict(re.findall(r"^\S+ (\S+) (\S+)", Path("/proc/mounts").read_text(), re.M))
        if next(mounts[str(p)] for p in (folder, *folder.parents) if str(p) in mounts) == "tmpfs":
            return "/var/tmp"
    return str(folder)


@contextmanager
def _on_disk(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HetpsError(
            f"cannot swap to {folder}: {error.strerror}. Make room there, or set "
            "memory.swap_folder to another disk, or memory.swap = false."
        ) from None
