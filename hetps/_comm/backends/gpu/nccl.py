"""The backend "nccl": NVIDIA's own collectives, through CuPy."""

import importlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from hetps._comm.algorithms.task import Task
from hetps._comm.backends.base import Backend, Launch, Operation
from hetps._comm.backends.gpu.stream import CollectiveStream
from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import share, together
from hetps._comm.transport.routes import Routes
from hetps._core.devices import Array, Gpu, address, dtype_name
from hetps._core.devices.wheels import nccl_advice
from hetps._core.errors import HetpsError

_TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float32", "float64")
_16_BIT = ("float16", "bfloat16")
_OPS = {"sum": "SUM", "mean": None, "prod": "PROD", "min": "MIN", "max": "MAX"}
_SHARES_GPUS = 23003  # The first version that has NCCL_MULTI_RANK_GPU_ENABLE.


def lacks(op: str | None, dtype: str) -> str | None:
    """Why NCCL cannot reduce this dtype with this op, or None if it can."""
    if op is None or (op in _OPS and dtype in _TYPES + _16_BIT):
        return None
    return f"NCCL has no {op} of {dtype}"


class NcclBackend(Backend):
    """Runs collectives on an NCCL communicator of the transport's ranks.

    Construct it on every rank. If NCCL cannot be used, all raise the same error.
    """

    def __init__(
        self, transport: Transport, device: Gpu, routes: Routes, stream: CollectiveStream
    ) -> None:
        self._gpu, self._stream = device, stream
        self._api = together(transport, partial(_load, device))
        self.version = str(self._api.get_version())
        _refuse_shared_gpus(transport, routes, self._api.get_version())
        key = together(transport, lambda: None if transport.rank else self._try("get_unique_id"))
        key = transport.loop.run(share(transport, key, bytes | None))[0]
        joined: Future[Any] = Future()

        def join() -> None:
            try:
                with device.current():
                    ranks = (transport.size, key, transport.rank)
                    joined.set_result(self._try("NcclCommunicator", *ranks))
            except Exception as error:
                joined.set_exception(error)

        # NCCL's start has no deadline of its own.
        threading.Thread(target=join, daemon=True).start()
        transport.loop.block_on(transport.when(joined.done, transport.peers))
        try:
            self._comm = together(transport, joined.result)
        except BaseException:
            if not joined.exception():
                joined.result().abort()  # It started here, but not on every rank.
            raise

    def close(self, abort: bool) -> None:
        """Waits for the host's other ranks, so it must never be left to the garbage collector."""
        if abort:
            self._comm.abort()
        else:
            self._comm.destroy()

    def obstacle(self, task: Task) -> str | None:
        return lacks(task.reduction.op if task.reduction else None, dtype_name(task.dtype))

    def is_exact(self, task: Task) -> bool:
        """NCCL sums 16-bit floats in 16 bits, and drops a NaN from a minimum or maximum."""
        reduction = task.reduction
        return not reduction or (dtype_name(task.dtype) in _TYPES and not reduction.orders_floats)

    def prepare(self, algorithm: str, task: Task) -> Operation:
        return partial(self._stream.run, self.launch(algorithm, task))

    def launch(self, algorithm: str, task: Task) -> Launch:
        def queue(x: Array, out: Array) -> None:
            with self._aborting():
                self.bind(task, x, out)()
            # Divided afterwards, since NCCL's own average rounds each rank's share.
            if task.reduction and task.reduction.op == "mean":
                task.reduction.finish(task.reduction.widen(out), task.team.size, out)

        return Launch(self, queue)

    def check(self, finished: bool) -> None:
        with self._aborting():
            self._comm.check_async_error()

    @contextmanager
    def _aborting(self) -> Iterator[None]:
        try:
            yield
        except self._api.NcclError as error:
            self._comm.abort()
            raise HetpsError(f"NCCL failed ({error}); NCCL_DEBUG=WARN shows why") from None

    def bind(self, task: Task, x: Array, out: Array, mean: str = "SUM") -> Callable[[], None]:
        """The bare call, which only queues its work. `mean` is the op that stands for a mean."""
        api, comm, name, root = self._api, self._comm, task.collective.name, task.team.root
        stream, even = self._gpu.cupy.cuda.get_current_stream().ptr, len(set(task.lengths)) == 1
        source, target = address(x), address(out)
        if task.reduction:
            kind = getattr(api, f"NCCL_{dtype_name(task.dtype).upper()}")
            how = (kind, getattr(api, f"NCCL_{_OPS[task.reduction.op] or mean}"))
            if name == "all_reduce":
                return partial(comm.allReduce, source, target, x.size, *how, stream)
            if name == "reduce":
                return partial(comm.reduce, source, target, x.size, *how, root, stream)
            if even:
                return partial(comm.reduceScatter, source, target, out.size, *how, stream)
            return self._grouped(
                partial(comm.reduce, address(piece), target, piece.size, *how, rank, stream)
                for rank, (given, _) in enumerate(task.routes)
                if (piece := x[given]).size
            )
        # As bytes, so that every dtype can travel.
        if name == "broadcast":
            return partial(comm.broadcast, source, target, out.nbytes, api.NCCL_UINT8, root, stream)
        if name == "all_gather" and even:
            return partial(comm.allGather, source, target, x.nbytes, api.NCCL_UINT8, stream)
        return self._grouped(
            partial(move, address(piece), piece.nbytes, api.NCCL_UINT8, rank, stream)
            for rank, (given, gotten) in enumerate(task.routes)
            for move, piece in ((comm.send, x[given]), (comm.recv, out[gotten]))
            if piece.size
        )

    def _grouped(self, calls: Any) -> Callable[[], None]:
        steps = [self._api.groupStart, *calls, self._api.groupEnd]

        def run() -> None:
            for step in steps:
                step()

        return run

    def _try(self, function: str, *arguments: object) -> Any:
        try:
            return getattr(self._api, function)(*arguments)
        except self._api.NcclError as error:
            raise HetpsError(f"NCCL did not start ({error}); NCCL_DEBUG=WARN shows why") from None


def _load(device: Gpu) -> Any:
    if os.environ.get("HETPS_NCCL") == "0":
        raise HetpsError("HETPS_NCCL is 0; unset it")
    api = importlib.import_module("cupy.cuda.nccl")
    if not api.available:
        cuda = device.cupy.cuda.runtime.runtimeGetVersion() // 1000
        raise HetpsError(f"CuPy finds no NCCL; {nccl_advice(cuda)}")
    return api


def _refuse_shared_gpus(transport: Transport, routes: Routes, version: int) -> None:
    """NCCL's own refusal gives no reason, and may leave the ranks that share nothing waiting."""
    host = os.environ.get("NCCL_HOSTID", transport.hosts[transport.rank])  # As NCCL sees it.
    allowed = version >= _SHARES_GPUS and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    told = transport.loop.run(share(transport, (host, allowed, version), tuple[str, bool, int]))
    hosts, allowances, versions = zip(*told, strict=True)
    gpus = [(host, gpu and gpu.identity) for host, gpu in zip(hosts, routes.gpus, strict=True)]
    for rank, each in enumerate(gpus):
        if gpus.index(each) != rank and not all(allowances):
            oldest = min(versions)
            upgrade = "install NCCL 2.30.3 or later and " if oldest < _SHARES_GPUS else ""
            raise HetpsError(
                f"ranks {gpus.index(each)} and {rank} share a GPU, which NCCL "
                f"{oldest // 10000}.{oldest // 100 % 100}.{oldest % 100} refuses; give each its "
                f"own, or {upgrade}set NCCL_MULTI_RANK_GPU_ENABLE=1"
            )
