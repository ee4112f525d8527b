"""hetps.torch runs on the GPU where there is one. What it is compared with runs on the CPU."""

import pytest
import torch
import torch.distributed as dist

import hetps.torch

from gpus import REAL


@pytest.fixture(scope="session")
def gloo():
    """Starts torch.distributed on hetps, and gives a group of all ranks on Gloo."""
    hetps.torch.init_process_group(timeout=60)
    yield dist.new_group(backend="gloo")
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda:0" if REAL else "cpu")
