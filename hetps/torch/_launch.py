"""Joins the MPI job that a PyTorch script was started in."""

import os
import time

import torch

from hetps._comm.communicator import Communicator, init
from hetps._comm.transport.world import launcher, world
from hetps._core.errors import HetpsError
from hetps._launch.cores import share_cores

_FIRST_FAILURE_SECONDS = 3.0  # By when torchrun has seen rank 0 fail, and has ended the others.


def join(timeout: float | None = None) -> Communicator:
    """A new communicator of all ranks, whose calls cannot be mixed up with the script's own."""
    _refuse_other_launchers()
    everyone = init()
    comm = Communicator(world(), timeout=timeout or everyone._dispatcher.transport.timeout)
    transport = comm._dispatcher.transport
    transport.loop.run(share_cores(transport, most=torch.get_num_threads()))
    return comm


def _refuse_other_launchers() -> None:
    """MPI would take each process for a job of its own, and each would train alone."""
    size = os.environ.get("WORLD_SIZE", "")
    if not size.isdecimal() or int(size) <= 1:
        return
    if "TORCHELASTIC_RUN_ID" in os.environ:
        time.sleep(_FIRST_FAILURE_SECONDS * (os.environ.get("LOCAL_RANK") != "0"))
        cause = "torchrun started this script"
    elif not launcher():
        cause = f"WORLD_SIZE is {size}, but no MPI launcher started this script"
    else:
        return
    raise HetpsError(
        f"{cause}, and hetps finds the other ranks through MPI. Start it with "
        f"`mpirun -n {size} python SCRIPT`, or with srun."
    )
