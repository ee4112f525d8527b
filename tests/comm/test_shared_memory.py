"""A job's shared memory: its size, who may open it, and what is left of it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from hetps._launch.launcher import python_on_ranks

from support import python, succeeds

pytestmark = pytest.mark.launches

PRELUDE = "import numpy as np, hetps\n"


@pytest.mark.parametrize("room", [8 << 20, 0])
def test_an_array_may_be_larger_than_the_shared_memory(room):
    script = f"""
import errno, os
allocate = os.posix_fallocate
def within_the_room(file, start, nbytes):
    if nbytes > {room}:
        raise OSError(errno.ENOSPC, "No space left on device")
    allocate(file, start, nbytes)
os.posix_fallocate = within_the_room
comm = hetps.init()
assert (comm.all_reduce(np.ones(10_000_000)) == 2).all()
assert ("memfd:hetps" in open("/proc/self/maps").read()) == {bool(room)}
print("right")
"""
    succeeds("-c", PRELUDE + script, ranks=2)


def test_another_user_cannot_open_a_jobs_shared_memory():
    if os.geteuid():
        pytest.skip("needs root, to become another user")
    script = """
import glob, os, subprocess, hetps
from hetps._comm.transport.shared_memory import MemoryAddress
def try_as_both(address):
    path = address.path
    tries = [subprocess.run(["head", "-c1", path], user=n, capture_output=True) for n in (0, 65534)]
    assert [each.returncode for each in tries] == [0, 1]
    print("refused")
    return map_it(address)
map_it, MemoryAddress.map = MemoryAddress.map, try_as_both
hetps.init().barrier()
"""
    result = python("-c", script, ranks=2)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("refused") >= 2


def test_a_killed_job_leaves_nothing_in_shared_memory():
    script = (
        "import os, numpy, hetps; comm = hetps.init(); comm.all_reduce(numpy.ones(10**6))\n"
        "print(open('/proc/self/maps').read(), flush=True); comm.barrier(); os.kill(os.getpid(), 9)"
    )
    mapped = python("-c", script, ranks=2).stdout
    assert "memfd:hetps" in mapped
    assert not [path for path in re.findall(r"/dev/shm/\S+", mapped) if Path(path).exists()]


def test_twelve_ranks_work_in_a_container_with_64_mb_of_shared_memory():
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    container = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"]).returncode:
        pytest.skip("needs user namespaces")
    script = """
comm = hetps.init()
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
