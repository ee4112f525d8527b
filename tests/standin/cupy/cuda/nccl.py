"""NCCL's calls on raw pointers, queued on a lazy stream. Messages travel as temporary files."""

import collections
import ctypes
import functools
import os
import secrets
import tempfile
import time
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np

import cupy

available = not os.environ.get("STANDIN_NO_NCCL")

NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = range(6, 10)

_UFUNCS = [np.add, np.multiply, np.fmax, np.fmin, np.add]
_DTYPES = ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16]
_group = None


class NcclError(RuntimeError):
    pass


def get_version():
    return int(os.environ.get("STANDIN_NCCL", 23003))


def get_unique_id():
    return secrets.token_bytes(128)


def groupStart():
    global _group
    _group = []


def groupEnd():
    """Within a group no call waits for another, so all sends go first."""
    global _group
    calls, _group = _group, None
    for half in (1, 2):
        for call in calls:
            cupy.cuda._streams[call[0]]._work.append(call[half])


def _at(pointer, count, datatype, skipped=0):
    dtype = np.dtype(_DTYPES[datatype])
    start = pointer + skipped * count * dtype.itemsize
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(start), dtype)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        self._open = False
        assert len(commId) == 128
        self._ranks, self._rank, self._name = range(ndev), rank, commId.hex()[:24]
        self._counts = collections.Counter()
        runtime = cupy.cuda.runtime
        gpu = os.environ.get("NCCL_HOSTID", "") + runtime.deviceGetPCIBusId(runtime.getDevice())
        gpus = self._exchange(zlib.crc32(gpu.encode()))
        may_share = get_version() >= 23003 and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        if len(set(gpus)) < ndev and not may_share:
            raise NcclError("NCCL_ERROR_INVALID_USAGE: invalid usage")
        self._open = True

    def __del__(self):
        """CuPy would call `destroy` here, which can hang."""
        assert not self._open, "an NCCL communicator was left to the garbage collector"

    def _exchange(self, number):
        """Every rank's number, once all have come."""
        for peer in self._ranks:
            self._give(np.array([number]), peer)
        return [int(self._take(np.array([0]), peer)[0]) for peer in self._ranks]

    def _path(self, side, source, dest):
        self._counts[side, source, dest] += 1
        name = f"nccl-{self._name}-{source}-{dest}-{self._counts[side, source, dest]}"
        return Path(tempfile.gettempdir(), name)

    def _give(self, values, peer):
        path = self._path("give", self._rank, peer)
        path.with_suffix(".draft").write_bytes(values.tobytes())
        path.with_suffix(".draft").rename(path)

    def _take(self, room, peer):
        path, deadline = self._path("take", peer, self._rank), time.monotonic() + 60
        while not path.exists():
            assert time.monotonic() < deadline
            time.sleep(0.0005)
        values = np.frombuffer(path.read_bytes(), room.dtype)
        path.unlink()
        assert values.shape == room.shape
        return values

    def _queue(self, stream, gives, takes, op=None):
        """`gives` is pairs of values and a peer, and `takes` of a room and its sources."""

        assert self._open

        def take():
            for room, peers in takes:
                parts = [self._take(room, peer) for peer in peers]
                room[...] = parts[0] if op is None else functools.reduce(_UFUNCS[op], parts)
                if op == NCCL_AVG:
                    room[...] = room / len(parts)

        alone = _group is None
        if alone:
            groupStart()
        _group.append((stream, lambda: [self._give(*each) for each in gives], take))
        if alone:
            groupEnd()

    def send(self, sendbuf, count, datatype, peer, stream):
        self._queue(stream, [(_at(sendbuf, count, datatype), peer)], [])

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._queue(stream, [], [(_at(recvbuf, count, datatype), [peer])])

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        gives = [(_at(sendbuff, count, datatype), n) for n in self._ranks if self._rank == root]
        self._queue(stream, gives, [(_at(recvbuff, count, datatype), [root])])

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        takes = [(_at(recvbuf, count, datatype, n), [n]) for n in self._ranks]
        self._queue(stream, [(_at(sendbuf, count, datatype), n) for n in self._ranks], takes)

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        takes = [(_at(recvbuf, count, datatype), self._ranks)] if self._rank == root else []
        self._queue(stream, [(_at(sendbuf, count, datatype), root)], takes, op)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        gives = [(_at(sendbuf, count, datatype), n) for n in self._ranks]
        self._queue(stream, gives, [(_at(recvbuf, count, datatype), self._ranks)], op)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        gives = [(_at(sendbuf, recvcount, datatype, n), n) for n in self._ranks]
        self._queue(stream, gives, [(_at(recvbuf, recvcount, datatype), self._ranks)], op)

    def check_async_error(self):
        pass

    def destroy(self):
        """Waits for all ranks."""
        if self._open:
            self._open = False
            self._exchange(0)

    def abort(self):
        self._open = False
