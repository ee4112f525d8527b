"""How fast parameter servers take in pushes, beside the measured limit of the link or the memory.

mpirun -n 2 python benchmarks/server.py 1                                # one server, on one host
tools/testhosts -H 6 -r 1gbit -- python benchmarks/server.py 2           # 4 workers, 2 servers

A link's limit is a plain stream of MPI messages to one server. The memory's is adding a push to the
weights, as if it were there already.
"""

import statistics
import sys
import time

import numpy as np
from mpi4py import MPI

import hetps

WORLD, SERVERS, ROUNDS = MPI.COMM_WORLD, int(sys.argv[1]), 3
comm, update = hetps.init(), np.ones(4 << 20, np.float32)
apart = len(set(WORLD.allgather(MPI.Get_processor_name()))) > 1
pushes = 6 if apart else 100


def rate(work, nbytes):
    comm.barrier()
    start = time.perf_counter()
    work()
    comm.barrier()
    return nbytes / (time.perf_counter() - start) / 1e6


def limit():
    weights, last = np.ones_like(update), WORLD.size - 1

    def work():
        for _ in range(pushes):
            if WORLD.rank == last:
                WORLD.Recv(weights, 0) if apart else np.add(weights, update, out=weights)
            elif WORLD.rank == 0 and apart:
                WORLD.Send(update, last)

    return rate(work, pushes * update.nbytes)


def intake():
    """Timed on the workers, from the first push until the last has left."""
    ps = hetps.ParameterServer({"w": update * 0}, D=0, Nm=1, servers=SERVERS)
    seconds = 0
    if ps.worker is None:
        ps.serve()
    else:
        start = time.perf_counter()
        for _ in range(pushes):
            ps.push({"w": update})
        seconds = time.perf_counter() - start
        assert (ps.close()["w"] == pushes * ps.workers).all()
    return pushes * ps.workers * update.nbytes / WORLD.allreduce(seconds, MPI.MAX) / 1e6


most, got = map(statistics.median, zip(*((limit(), intake()) for _ in range(ROUNDS)), strict=True))
if WORLD.rank == 0:
    print(
        f"{SERVERS} of {WORLD.size} ranks serve: {got:,.0f} MB/s, {got / most:.2f} times the "
        f"{most:,.0f} MB/s of {'one link' if apart else 'the memory'}"
    )
