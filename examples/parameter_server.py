"""Fits a linear model in your own training loop, under a staleness bound that can be audited.

mpirun -n 4 python examples/parameter_server.py runs/linear
hetps audit runs/linear
"""

import sys

import numpy as np

import hetps

TRUTH = np.linspace(-1, 1, 20)

record = sys.argv[1] if len(sys.argv) > 1 else None
ps = hetps.ParameterServer({"w": np.zeros(20)}, D=1, Nm=2, servers=1, record=record)

if ps.worker is None:
    final = ps.serve()
    print(f"largest error after {ps.workers} workers: {np.abs(final['w'] - TRUTH).max():.1e}")
else:
    random = np.random.default_rng(ps.worker)
    for _ in range(300):
        x = random.normal(size=(32, 20))
        w = ps.pull()["w"]  # waits if this worker is too far ahead
        gradient = x.T @ (x @ w - x @ TRUTH) / len(x)
        ps.push({"w": -0.1 / ps.workers * gradient})
    final = ps.close()
