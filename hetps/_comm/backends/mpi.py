"""The algorithm "mpi": the MPI library's own collective, for fabrics on which that is faster."""

from itertools import accumulate
from typing import TYPE_CHECKING, Any

from hetps._comm.algorithms.task import Task
from hetps._comm.transport.world import load_mpi
from hetps._core.devices import Array, as_bytes, overlap

if TYPE_CHECKING:
    from mpi4py import MPI


def supports(task: Task) -> bool:
    """Whether every MPI gives what hetps promises. Their minimum and maximum may drop a NaN."""
    if not 0 < sum(task.lengths) * task.dtype.itemsize < 2**31:
        return False
    if task.reduction is None:
        return True
    ordered_floats = task.reduction.op in ("min", "max") and task.dtype.kind == "f"
    # Some saturate narrower integers, where NumPy wraps.
    plain = task.dtype.kind in "iuf" and task.dtype.itemsize in (4, 8)
    return plain and task.reduction.dtype == task.dtype and not ordered_floats


def run(comm: "MPI.Intracomm", task: Task, x: Array, out: Array) -> None:
    mpi, name, root = load_mpi(), task.collective.name, task.team.root
    in_place = overlap(x, out)
    if task.reduction:
        op = getattr(mpi, "SUM" if task.reduction.op == "mean" else task.reduction.op.upper())
        if name == "reduce_scatter":
            comm.Reduce_scatter(x.copy() if in_place else x, out, task.lengths, op)
        elif name == "reduce":
            comm.Reduce(mpi.IN_PLACE if in_place else x, out if out.size else None, op, root)
        else:
            comm.Allreduce(mpi.IN_PLACE if in_place else x, out, op)
        task.reduction.finish(out, task.team.size, out)
    elif name == "broadcast":
        if x.size and not in_place:
            out[...] = x
        comm.Bcast(as_bytes(out), root)
    else:
        x = x.copy() if in_place else x
        sent, gotten = (
            _cut(a, [route[n] for route in task.routes]) for n, a in enumerate((x, out))
        )
        if name == "scatter":
            comm.Scatterv(sent, as_bytes(out), root)
        elif name == "gather":
            comm.Gatherv(as_bytes(x), gotten, root)
        elif name == "all_gather":
            comm.Allgatherv(as_bytes(x), gotten)
        else:
            comm.Alltoallv(sent, gotten)


def _cut(array: Array, spans: list[slice]) -> Any:
    counts = [(span.stop - span.start) * array.itemsize for span in spans]
    return as_bytes(array), (counts, [0, *accumulate(counts[:-1])])
