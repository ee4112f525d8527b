"""Communicators for each way in which arrays can travel, for the tests that run on every rank."""

import contextlib
import socket

import numpy as np
import pytest
from mpi4py import MPI

import hetps
from hetps._comm.transport.routes import mpi_is_cuda_aware
from hetps._core.devices import HOST, gpu, on_gpu, to_host
from hetps._core.devices.cuda import count_gpus

import gpus
from arrays import assert_same

WORLD = MPI.COMM_WORLD
_OURS = {"HETPS_NCCL": "0", "HETPS_CUDA_AWARE_MPI": "0"}
PATHS = {
    "kernel": _OURS | {"HETPS_CUDA_KERNEL": "1"},
    "ipc": _OURS | {"HETPS_CUDA_KERNEL": "0"},
    "staged": _OURS | {"HETPS_CUDA_IPC": "0"},
    "aware": _OURS | {"HETPS_CUDA_AWARE_MPI": "1", "HETPS_CUDA_IPC": "0"},
    "two-hosts": _OURS | {"HETPS_CUDA_KERNEL": "1"},
    "nccl": {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "HETPS_CUDA_KERNEL": "0"},
}


@contextlib.contextmanager
def setting(path, index=WORLD.rank, **variables):
    """A communicator, and this rank's device. A variable of None is left unset."""
    if path == "numpy":
        yield hetps.Communicator(WORLD, timeout=60), HOST
        return
    if not gpus.USABLE:
        pytest.skip("needs a GPU, or C++ for the stand-in")
    if gpus.REAL and path == "aware" and not mpi_is_cuda_aware():
        pytest.skip("needs a CUDA-aware MPI")
    gpus.load_cupy()
    device = gpu(index % count_gpus())
    with pytest.MonkeyPatch.context() as patch, device.current():
        for name, value in (PATHS[path] | variables).items():
            patch.delenv(name, raising=False) if value is None else patch.setenv(name, value)
        if path == "two-hosts":
            patch.setattr(socket, "gethostname", lambda: f"host{WORLD.rank % 2}")
        comm = hetps.Communicator(WORLD, timeout=60)
        comm.all_reduce(device.put(np.ones(1, np.float32)))
        if path == "nccl" and gpus.REAL and not comm._dispatcher.gpus.nccl:
            pytest.skip(comm._dispatcher.gpus.why_no_nccl)
        yield comm, device


def check(result, expected, device):
    assert result is None or on_gpu(result) == (device is not HOST)
    assert_same(None if result is None else to_host(result), expected)
