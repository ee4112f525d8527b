"""Registers hetps with torch.distributed, and makes its process groups."""

import os
import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store, TCPStore

from hetps._comm.call import Call, mismatch
from hetps._comm.communicator import Communicator, checked_timeout
from hetps._comm.transport.channel import share
from hetps._comm.transport.subgroup import SubgroupTransport
from hetps._core.errors import HetpsError
from hetps.torch._launch import join
from hetps.torch._process_group import DEVICE_TYPES, NAME, ProcessGroup

_STORE_TIMEOUT = timedelta(seconds=60)


def init_process_group(*, timeout: timedelta | float | None = None) -> None:
    """Starts `torch.distributed` with hetps as its backend. Call it on every rank.

    It takes the place of `torch.distributed.init_process_group`, in a script that `mpirun` or
    `srun` has started. Like `torchrun`, it sets the variables `RANK`, `WORLD_SIZE`, `LOCAL_RANK`
    and `LOCAL_WORLD_SIZE`. From then on, an uncaught exception on one rank ends the whole job.

    Args:
        timeout: How long a call may wait for other ranks, as a `timedelta` or in seconds. The
            default is that of `hetps.init`.

    Raises:
        HetpsError: The script was started by `torchrun`, or `torch.distributed` has been started.
        PeerTimeoutError: A rank did not arrive in time.
    """
    if dist.is_initialized():
        raise HetpsError(
            "torch.distributed has been started already. This call takes the place of "
            "torch.distributed.init_process_group, so remove that one."
        )
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    job = join(None if seconds is None else checked_timeout(seconds))
    transport, hook = job._dispatcher.transport, sys.excepthook
    hosts, rank = transport.hosts, job.rank
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(job.size),
        LOCAL_RANK=str(hosts[:rank].count(hosts[rank])),
        LOCAL_WORLD_SIZE=str(hosts.count(hosts[rank])),
    )
    os.environ.setdefault("MASTER_ADDR", hosts[0])  # Accelerate insists on it, and never uses it.

    def create(options: Any, _: object) -> ProcessGroup:
        return _new_group(job, options.global_ranks_in_group, options.timeout.total_seconds())

    dist.Backend.register_backend(NAME, create, extended_api=True, devices=DEVICE_TYPES)
    limit = min(timedelta(days=3650).total_seconds(), transport.timeout)  # It may be infinite.
    dist.init_process_group(
        NAME, store=_store(job), rank=rank, world_size=job.size, timeout=timedelta(seconds=limit)
    )
    sys.excepthook = hook  # PyTorch's would hold the message back until the job has been ended.


def _store(job: Communicator) -> Store:
    """PyTorch's key-value store, on a free port. Groups with other backends meet through it."""
    hosts = job._dispatcher.transport.hosts
    host = hosts[0] if len(set(hosts)) > 1 else "localhost"

    def connect(port: int) -> TCPStore:
        try:
            return TCPStore(host, port, None, not port, _STORE_TIMEOUT, wait_for_workers=False)
        except dist.DistError as error:
            raise HetpsError(
                f"rank {job.rank} could not reach PyTorch's store on {host} ({error}). Let the "
                "hosts reach each other by name, over TCP."
            ) from None

    first = None if job.rank else connect(0)
    port = job.broadcast(first.port if first else None)
    return first or connect(port)


def _new_group(job: Communicator, ranks: list[int], timeout: float) -> ProcessGroup:
    """Only the members call this. No `ranks` stands for the whole job."""
    dispatcher, members = job._dispatcher, ranks or list(range(job.size))
    transport = dispatcher.transport
    # MPI would wait for ever for a rank that does not come, or that names other members.
    meeting = share(SubgroupTransport(transport, members), members, list[int])
    lists = dispatcher.guard("new_group", transport.loop.run, meeting)
    if any(each != members for each in lists):
        raise mismatch([Call(f"new_group({each})") for each in lists])
    part = transport.among(members)
    try:
        return ProcessGroup(Communicator(part, timeout=timeout), ranks)
    finally:
        part.Free()
