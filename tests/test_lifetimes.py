"""What a whole program takes from MPI, NCCL and /dev/shm, and gives back."""

import shutil
import subprocess

import pytest

from hetps._launch.launcher import python_on_ranks

import gpus
from support import python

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


def test_twelve_ranks_work_in_a_container_with_64_mb_of_shared_memory():
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    container = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"]).returncode:
        pytest.skip("needs user namespaces")
    script = """
for algorithm in ("auto", "ring", "mpi"):
    assert (comm.all_reduce(np.ones(1_000_000), algorithm=algorithm) == 12).all()
import shutil
assert shutil.disk_usage("/dev/shm").used < 32 << 20
print("right")
"""
    command, environment = python_on_ranks(12, ["-c", PRELUDE + script])
    environment.pop("UCX_TLS", None)
    result = subprocess.run(
        [*container, *command], env=environment, capture_output=True, text=True, timeout=180
    )
    assert (result.returncode, result.stdout.count("right")) == (0, 12), result.stderr
