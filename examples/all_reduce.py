"""Sums an array over all ranks.  Run it with: mpirun -n 4 python examples/all_reduce.py"""

import numpy as np

import hetps

comm = hetps.init(timeout=60)
x = np.full(4, comm.rank + 1.0)

total = comm.all_reduce(x)
comm.all_reduce(x, op="max", out=x)

if comm.rank == 0:
    print(f"{comm.size} ranks: sum {total}, max {x}")
