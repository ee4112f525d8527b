"""How much of a core a rank uses while it waits, beside MPI's own barrier.

mpirun -n 2 python benchmarks/waiting.py
"""

import time

import numpy as np
from mpi4py import MPI

import hetps

SECONDS = 1.0

comm = hetps.init()
x = np.ones(1000)


def report(name, early, late):
    """Rank 0 makes its call at once, and rank 1 a second later."""
    comm.barrier()
    if comm.rank:
        time.sleep(SECONDS)
        late()
        return
    wall, cpu = time.perf_counter(), time.process_time()
    early()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{name:<22} waited {wall:.2f} s on {cpu / wall:6.1%} of a core (measured)")


if comm.size != 2:
    raise SystemExit(__doc__)
report("all_reduce", lambda: comm.all_reduce(x), lambda: comm.all_reduce(x))
report("barrier", comm.barrier, comm.barrier)
report("recv", lambda: comm.recv(1), lambda: comm.send(x, 0))
server = hetps.ParameterServer({"w": x})
report("ParameterServer.close", server.close, server.serve)
report("MPI_Barrier", MPI.COMM_WORLD.Barrier, MPI.COMM_WORLD.Barrier)
