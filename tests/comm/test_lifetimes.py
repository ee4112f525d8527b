"""What a whole program takes from MPI and NCCL, and gives back."""

import pytest

import gpus
from support import python

pytestmark = pytest.mark.launches

PRELUDE = "import numpy as np, hetps\ncomm = hetps.init()\n"


def test_a_program_may_drop_more_communicators_than_mpi_has():
    script = """
from mpi4py import MPI
taken = [MPI.COMM_SELF.Dup() for _ in range(1950)]  # MPICH has 2,048.
for n in range(150):
    part = comm.split(0)
    part.send(np.array([n]), 1 - part.rank)
    assert part.recv(1 - part.rank) == n
print("right")
"""
    result = python("-c", PRELUDE + script, ranks=2)
    assert (result.returncode, result.stdout.count("right")) == (0, 2), result.stderr


@gpus.needs_standin
@pytest.mark.parametrize("ending", ["", "from mpi4py import MPI; MPI.Finalize()"])
def test_nccl_is_closed_in_one_order_when_the_program_ends(ending):
    script = f"""
import cupy, cupy.cuda.nccl as nccl, os
destroy = nccl.NcclCommunicator.destroy
nccl.NcclCommunicator.destroy = lambda self: (destroy(self), os.write(1, b"destroyed "))
parts = [comm.split(0) for _ in range(3)]
for part in (*parts, comm):
    part.all_reduce(cupy.asarray(np.ones(3)), algorithm="nccl")
del parts[comm.rank]
{ending}
"""
    sharing = gpus.ENVIRONMENT | {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}
    result = python("-c", PRELUDE + script, ranks=2, env=sharing)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("destroyed") == 2 * 4
