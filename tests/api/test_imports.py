"""What importing hetps does, and who may import it."""

import pytest

from support import python, succeeds


@pytest.mark.slow
@pytest.mark.launches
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


def test_importing_starts_no_mpi_and_loads_nothing_heavy():
    script = "import sys, hetps; hetps.init, hetps.ParameterServer; print(*sys.modules)"
    loaded = set(python("-c", script).stdout.split())
    assert "hetps._comm.communicator" in loaded
    assert not loaded & {"mpi4py.MPI", "torch", "cupy", "matplotlib"}
