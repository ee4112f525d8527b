"""Situations that break tools of this kind, on real ranks."""

import os

import pytest

from support import python

PRELUDE = "import numpy as np, hetps\n"


def succeeds(*arguments, ranks):
    result = python(*arguments, ranks=ranks)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("right") == ranks


def test_an_empty_array_gives_an_empty_result():
    script = """
comm, empty = hetps.init(), np.ones((0, 3), np.float32)
for name in ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "scatter"):
    result = getattr(comm, name)(empty)
    assert (result.shape, result.dtype) == (empty.shape, empty.dtype), name
print("right")
"""
    succeeds("-c", PRELUDE + script, ranks=3)


def test_more_elements_than_a_c_int_counts():
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 15 << 30:
        pytest.skip("needs 16 GB of memory")
    script = """
comm, x = hetps.init(), np.empty(2**31 + 8, np.uint8)
for algorithm in ("auto", "ring", "mpi"):
    x.fill(1 + comm.rank)
    x[-1] = 7
    comm.all_reduce(x, out=x, algorithm=algorithm)
    assert (x[:-1].min(), x[:-1].max(), x[-1]) == (3, 3, 14), algorithm
x.fill(comm.rank)
comm.broadcast(x, root=1, out=x, algorithm="ring-whole")  # One message of that size.
assert x.min() == x.max() == 1
print("right")
"""
    succeeds("-c", PRELUDE + script, ranks=2)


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


def test_a_data_loaders_processes_may_import_hetps(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "loading.py").write_text("""
import hetps
from torch.utils.data import DataLoader

class Squares:
    def __len__(self): return 4
    def __getitem__(self, i):
        from hetps import Communicator, ParameterServer
        return i * i

if __name__ == "__main__":
    comm = hetps.init()
    for how in ("fork", "spawn"):
        loader = DataLoader(Squares(), 2, num_workers=1, multiprocessing_context=how)
        assert [comm.all_reduce(batch).tolist() for batch in loader] == [[0, 2], [8, 18]]
    comm.barrier()
    print("right")
""")
    succeeds(tmp_path / "loading.py", ranks=2)
