"""The backend "mpi": the MPI library's own collectives, for fabrics on which those are faster."""

from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from hetps._comm.algorithms.task import Task
from hetps._comm.backends.base import Backend, Operation
from hetps._comm.transport.base import Transport
from hetps._comm.transport.world import load_mpi
from hetps._core.devices import Array, as_bytes, overlap

if TYPE_CHECKING:
    from mpi4py import MPI


class MpiBackend(Backend):
    """Runs collectives on `comm`, which has the ranks of `transport`.

    It makes MPI's non-blocking calls if `concurrent`, and otherwise the blocking ones.
    """

    on_host = True

    def __init__(self, transport: Transport, comm: "MPI.Intracomm", concurrent: bool) -> None:
        self._transport, self._comm, self._concurrent = transport, comm, concurrent

    def obstacle(self, task: Task) -> str | None:
        if not 0 < sum(task.lengths) * task.dtype.itemsize < 2**31:
            return "not every MPI takes an array of this size"
        if task.reduction is None:
            return None
        # Some MPIs saturate 8-bit and 16-bit integers, where NumPy wraps.
        plain = task.dtype.kind in "iuf" and task.dtype.itemsize in (4, 8)
        exact = plain and task.reduction.dtype == task.dtype and not task.reduction.orders_floats
        return None if exact else "not every MPI gives NumPy's result"

    def prepare(self, algorithm: str, task: Task) -> Operation:
        return partial(self._run, task)

    async def _run(self, task: Task, x: Array, out: Array) -> None:
        name, *arguments = _call(task, x, out)
        if self._concurrent:
            await self._transport.when(getattr(self._comm, f"I{name.lower()}")(*arguments).Test)
        else:
            getattr(self._comm, name)(*arguments)
        if task.reduction:
            task.reduction.finish(out, task.team.size, out)


def _call(task: Task, x: Array, out: Array) -> tuple[Any, ...]:
    """The name of mpi4py's method, and its arguments."""
    mpi, name, root = load_mpi(), task.collective.name, task.team.root
    in_place = overlap(x, out)
    if task.reduction:
        op = getattr(mpi, "SUM" if task.reduction.op == "mean" else task.reduction.op.upper())
        if name == "reduce_scatter":
            return "Reduce_scatter", x.copy() if in_place else x, out, task.lengths, op
        if name == "reduce":
            return "Reduce", mpi.IN_PLACE if in_place else x, out if out.size else None, op, root
        return "Allreduce", mpi.IN_PLACE if in_place else x, out, op
    if name == "broadcast":
        if x.size and not in_place:
            out[...] = x
        return "Bcast", as_bytes(out), root
    x = x.copy() if in_place else x
    sent, gotten = (_cut(a, [route[n] for route in task.routes]) for n, a in enumerate((x, out)))
    return {
        "scatter": ("Scatterv", sent, as_bytes(out), root),
        "gather": ("Gatherv", as_bytes(x), gotten, root),
        "all_gather": ("Allgatherv", as_bytes(x), gotten),
        "all_to_all": ("Alltoallv", sent, gotten),
    }[name]


def _cut(array: Array, spans: list[slice]) -> Any:
    counts = [(span.stop - span.start) * array.itemsize for span in spans]
    return as_bytes(array), (counts, [0, *accumulate(counts[:-1])])
