"""Joins the GPUs of one host for the kernel, and tries it on known values before it is trusted."""

import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from hetps._comm.algorithms import registry
from hetps._comm.algorithms.collective import COLLECTIVES, Team
from hetps._comm.algorithms.reductions import reduction
from hetps._comm.algorithms.task import Task
from hetps._comm.backends.gpu.executor import MOST_RANKS, Executor, Fifos, compiled, variant_for
from hetps._comm.backends.gpu.primitives import IN_FLIGHT, SLOTS, fuse, one_hop
from hetps._comm.transport import ipc
from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import share
from hetps._comm.transport.routes import Routes, TransferPath
from hetps._core.devices import Array, Gpu, to_host
from hetps._core.errors import HetpsError, InputError

T = TypeVar("T")

MOST_CHANNELS = 32
_TRIAL_SECONDS = 10.0
_TRIAL_SLICE = 512


class NoKernelError(HetpsError):
    """The kernel cannot be used. All ranks of the host raise it, with the same reason."""


def is_wanted() -> bool | None:
    """What HETPS_CUDA_KERNEL says, if it is set."""
    if (told := os.environ.get("HETPS_CUDA_KERNEL")) not in (None, "0", "1"):
        raise InputError(f"HETPS_CUDA_KERNEL must be 0 or 1, not {told!r}.")
    return None if told is None else told == "1"


def connect(host: Transport, device: Gpu, routes: Routes) -> Executor:
    """Call on every rank of `host`, which has the ranks of one host. `routes` is among those."""
    on_all = partial(_on_all, host)
    channels = on_all(partial(_channels, host.rank, device, routes))
    fifos = Fifos(host.size, min(host.loop.run(share(host, channels, int))))

    def allocate() -> tuple[Array, bytes]:
        memory, handle = ipc.allocate(device, fifos.nbytes)
        fifos.clear(memory)
        device.finish()
        return memory, handle

    own, handle = on_all(allocate)
    handles, memories = host.loop.run(share(host, handle, bytes)), []

    def open_all() -> None:
        for rank, theirs in enumerate(handles):
            memories.append(own if rank == host.rank else ipc.open_(device, theirs, fifos.nbytes))
        compiled(variant_for(_trial_task(Team(0, 1, 0, (0,)), 0)), device.index)

    executor = None
    try:
        on_all(open_all)
        executor = Executor(device, host.rank, fifos, memories)
        on_all(partial(_try_out, host, executor))
    except NoKernelError:
        # Nobody may free its memory while another rank has it open.
        memories.clear()
        if executor:
            executor.close_peers()
        host.loop.run(share(host, None, None))
        raise
    return executor


def _on_all(host: Transport, action: Callable[[], T]) -> T:
    """CuPy's errors have no common base, and any of them only rules out the kernel."""
    failure = None
    try:
        result = action()
    except NoKernelError as error:
        failure = str(error)
    except HetpsError:
        raise
    except Exception as error:
        failure = f"it could not be set up ({' '.join(str(error).split())[:200]})"
    for reason in filter(None, host.loop.run(share(host, failure, str | None))):
        raise NoKernelError(reason)
    return result


def _channels(rank: int, device: Gpu, routes: Routes) -> int:
    """How many this rank could run. Raises if it cannot run the kernel at all."""
    ranks, wanted = len(routes.gpus), is_wanted()
    if wanted is False:
        raise NoKernelError("HETPS_CUDA_KERNEL is 0")
    if ranks > MOST_RANKS:
        raise NoKernelError(f"it joins at most {MOST_RANKS} ranks of a host")
    if list(routes.pairs()) != [TransferPath.IPC]:
        raise NoKernelError("CUDA IPC does not join all GPUs of the host")
    identities = [gpu and gpu.identity for gpu in routes.gpus]
    sharers = Counter(identities)[identities[rank]]
    if sharers > 1 and not (wanted or device.has_mps):
        raise NoKernelError("ranks share a GPU, on which their kernels take turns without MPS")
    # All channels must be resident at once, and leave room for the program's own kernels.
    return max(1, min(MOST_CHANNELS, device.multiprocessors // (2 * sharers)))


def _trial_task(team: Team, count: int) -> Task:
    dtype = np.dtype(np.float32)
    return Task(COLLECTIVES["all_reduce"], team, dtype, (count,), reduction("sum", dtype), True)


def _try_out(host: Transport, executor: Executor) -> None:
    """A ring and a one-hop all-reduce, in slices so short that every slot is used again."""
    ranks, device = host.size, executor.device
    team = Team(host.rank, ranks, 0, (0,) * ranks)
    count = executor.fifos.channels * IN_FLIGHT * SLOTS * _TRIAL_SLICE // 4 + 2 * ranks + 1
    task, pattern = _trial_task(team, count), np.arange(count, dtype=np.float32) % 251
    plans = [
        registry.plan_for(task.collective, "ring", team._replace(rank=n)) for n in range(ranks)
    ]
    trials = (
        (ranks, fuse(plans, task.collective, team)[host.rank]),
        (1, one_hop(task.collective, team)),
    )
    x, results = device.put(pattern * (host.rank + 1)), device.empty((2, count), task.dtype)
    results.fill(-1)
    programs = [
        executor.pack(primitives, task, task.cut_into(chunks), False, _TRIAL_SLICE)
        for chunks, primitives in trials
    ]
    for program, out in zip(programs, results, strict=True):
        executor.launch(program, x, out, _TRIAL_SECONDS)
    found = to_host(results)
    if executor.gave_up:
        raise NoKernelError(f"its trial did not finish within {_TRIAL_SECONDS:g} s")
    if (found != pattern * (ranks * (ranks + 1) // 2)).any():
        raise NoKernelError("its trial gave wrong sums; please report this")
