"""Devices, lazy streams, and memory that belongs to somebody else."""

import collections
import ctypes
import threading
import time
import weakref

import numpy as np

from cupy.cuda import runtime

__all__ = ["runtime"]

_streams, _events = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
_blocking_waits = 0


class _State(threading.local):
    def __init__(self):
        self.devices, self.streams = [0], []


_state = _State()


class Device:
    def __init__(self, device=None):
        self.id = _state.devices[-1] if device is None else device

    def __enter__(self):
        _state.devices.append(self.id)
        return self

    def __exit__(self, *exception):
        _state.devices.pop()


class Stream:
    def __init__(self, non_blocking=False, priority=None):
        assert non_blocking, "other streams wait for the default one, which would hide mistakes"
        self._work, self._lock, self.ptr = collections.deque(), threading.RLock(), id(self)
        _streams[self.ptr] = self

    def __enter__(self):
        _state.streams.append(self)
        return self

    def __exit__(self, *exception):
        _state.streams.pop()

    def wait_event(self, event):
        self._work.append(lambda: event._stream._run(until=lambda: event._reached))

    def _run(self, until):
        """Returns False if it has come to work that is still running."""
        if runtime._fault:
            raise runtime.CUDARuntimeError(runtime._fault)
        with self._lock, np.errstate(all="ignore"):
            while self._work and not until():
                if self._work[0]() is False:
                    return False
                self._work.popleft()
        return True

    def synchronize(self):
        global _blocking_waits
        _blocking_waits += 1
        while not self._run(until=lambda: False):
            pass


_default = Stream(non_blocking=True)


def get_current_stream():
    return _state.streams[-1] if _state.streams else _default


class Event:
    def __init__(self, disable_timing=False):
        self._reached = self._asked = False
        self._is_timed = not disable_timing
        self.ptr = id(self)
        _events[self.ptr] = self

    def record(self, stream=None):
        self._stream = stream or get_current_stream()
        self._stream._work.append(lambda: setattr(self, "_reached", time.perf_counter()))

    @property
    def done(self):
        """False for ever on a device that has failed."""
        return runtime.eventQuery(self.ptr) == 0

    def _poll(self):
        """Never at the first asking, unless some other wait has got the work done."""
        if self._asked:
            self._stream._run(until=lambda: self._reached)
        self._asked = True
        return self._reached

    def synchronize(self):
        global _blocking_waits
        _blocking_waits += not self._reached
        while not self._stream._run(until=lambda: self._reached):
            pass


def get_elapsed_time(start_event, end_event):
    assert all(each._is_timed and each._reached for each in (start_event, end_event))
    return 1e3 * (end_event._reached - start_event._reached)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self._bytes = (ctypes.c_char * size).from_address(ptr)
        self._bytes.owner = owner


class MemoryPointer:
    def __init__(self, mem, offset):
        assert offset == 0
        self.mem = mem


def alloc_pinned_memory(size):
    """Longer than was asked for, as CuPy's pool makes it."""
    return bytearray(b"Z" * (size + 512))
