"""Times `send` and `recv` there and back between two ranks, beside MPI's `Send` and `Recv`.

mpirun -n 2 python benchmarks/ping_pong.py
"""

from statistics import geometric_mean

import numpy as np
from mpi4py import MPI

import hetps
from hetps._bench.measure import TimingSettings, alternate

comm, world = hetps.init(), MPI.COMM_WORLD
peer, ratios = 1 - comm.rank, []


def with_hetps(x, out):
    if peer:
        comm.send(x, peer)
    comm.recv(peer, out)
    if not peer:
        comm.send(x, peer)


def with_mpi(x, out):
    if peer:
        world.Send(x, peer)
    world.Recv(out, peer)
    if not peer:
        world.Send(x, peer)


for size in (8 * 4**power for power in range(12)):
    x, out = np.ones((2, size // 4), np.float32)
    calls = [(with_hetps, (x, out)), (with_mpi, ((x, MPI.FLOAT), (out, MPI.FLOAT)))]
    ours, theirs = (each.time_us / 2 for each in alternate(comm, calls, TimingSettings()))
    ratios.append(theirs / ours)
    if peer:
        print(f"{size:>10,} B: hetps {ours:8.2f} us, MPI {theirs:8.2f} us, {ratios[-1]:.2f}x")
if peer:
    print(f"geometric mean {geometric_mean(ratios):.2f}x, at the worst size {min(ratios):.2f}x")
