"""Checks a rank's own arguments, and brings any array into the flat form that algorithms take."""

import numbers
import sys
from typing import Any

import numpy as np

from hetps._comm.algorithms import registry
from hetps._comm.algorithms.collective import COLLECTIVES, Distribution, Team
from hetps._comm.algorithms.reductions import reduction
from hetps._comm.algorithms.task import Task
from hetps._comm.call import ArraySpec, Call, Container, Shape, cuts
from hetps._core import devices
from hetps._core.devices import HOST, Array, Device, as_tensor, device_of, is_tensor, on_gpu, view
from hetps._core.errors import HetpsError, suggest

NUMBERS = (bool, int, float, complex)
_MPI_OPS = ("SUM", "PROD", "MIN", "MAX", "LOR", "LAND", "LXOR", "BOR", "BAND", "BXOR")
_INTEGER_LIMIT = 2**63


def checked_rank(rank: object, size: int) -> int:
    if not isinstance(rank, int | numbers.Integral) or not 0 <= int(rank) < size:
        raise HetpsError(f"there is no rank {rank!r}; the ranks are 0 to {size - 1}")
    return int(rank)


def builtin(value: Any) -> Any:
    """NumPy's scalars and subclasses of `str` as Python's own, which all ranks spell alike."""
    if isinstance(value, str):
        return str.__str__(value)
    return value.item() if isinstance(value, np.generic) else value


def op_name(op: Any) -> Any:
    """hetps's name for an op that has another. Anything else is returned as it is."""
    if (mpi := sys.modules.get("mpi4py.MPI")) and isinstance(op, mpi.Op):
        return next((name.lower() for name in _MPI_OPS if op == getattr(mpi, name)), op)
    op = builtin(op)
    return "mean" if isinstance(op, str) and op == "avg" else op


def container_of(x: object) -> Container:
    if type(x) in NUMBERS:
        return Container.NUMBER
    return Container.TENSOR if is_tensor(x) else Container.ARRAY


def readable_view(x: Any, op: object = None, ranks: int = 1) -> Array:
    """The values of an array, a tensor or a Python number, for a reduction by `op` or for none."""
    if type(x) not in NUMBERS:
        return view(x)
    if isinstance(x, bool) and op in ("sum", "prod"):
        x = int(x)  # As Python adds them. NumPy's sum of booleans is their "or".
    if type(x) is int:
        worst = abs(x) * ranks if op == "sum" else abs(x) ** min(ranks, 64) if op == "prod" else x
        if not -_INTEGER_LIMIT <= worst < _INTEGER_LIMIT:
            raise HetpsError(
                "a Python integer travels as 64 bits, which the result might overflow; pass a "
                "float, or a NumPy integer if it may wrap around"
            )
    return np.array(x)


def writable_view(out: Any) -> Array:
    target = view(out, for_writing=True)
    locked = isinstance(out, np.generic) or not (on_gpu(target) or target.flags.writeable)
    if locked or devices.overlaps_itself(target):
        raise HetpsError(
            "out is read-only or broadcast, or its elements share memory; pass an array that can "
            "be written to"
        )
    return target


def form_of(array: Array) -> ArraySpec:
    return ArraySpec(devices.dtype_name(array.dtype), array.shape, on_gpu(array))


def view_out(out: Any, form: ArraySpec) -> Array:
    """A writable view of `out`, which must match `form`."""
    target = writable_view(out)
    if form_of(target) != form:
        raise HetpsError(
            f"out is {form_of(target)}, but the result is {form}; pass an out like the result"
        )
    return target


def describe(given: Call, team: Team, x: Any, out: Any) -> tuple[Call, Array | None, Array | None]:
    """Checks a call's arguments as the user gave them, and returns it with views of x and out.

    A bad argument goes in the call's `problem` and is not raised, since all ranks must hear of it.
    """
    collective, op, algorithm = COLLECTIVES[given.name], op_name(given.op), builtin(given.algorithm)
    axes, counts = given.axes, None
    try:
        root = checked_rank(given.root, team.size)
        if algorithm != "auto" and algorithm not in (known := registry.names(collective, gpu=True)):
            advice = suggest(algorithm, ["auto", *known])
            raise HetpsError(f"{collective.name} has no algorithm {algorithm!r}. {advice}")
        gives, gets = (
            each.of(team._replace(root=root), 1) for each in (collective.has, collective.wants)
        )
        source = None if x is None and not gives else readable_view(x, op, team.size)
        target = None if out is None or not gets else writable_view(out)
        if len({device_of(array) for array in (source, target) if array is not None}) > 1:
            raise HetpsError("x and out are on different devices; pass an out on x's, or none")
        if source is not None:
            if collective.reduces:
                reduction(op, source.dtype)
            if collective.chunks(team.size):
                axes = _checked_axis(axes[0], source), _checked_axis(axes[1], source)
        if given.counts is not None:
            rows = None if source is None else source.shape[axes[0]]
            counts = _checked_counts(given.counts, team.size, rows)
    except HetpsError as problem:
        return Call(collective.name, problem=str(problem)), None, None
    x_form, out_form = (None if array is None else form_of(array) for array in (source, target))
    call = Call(given.name, op, root, algorithm, axes, x_form, out_form, counts, container_of(x))
    return call, source, target


def _checked_axis(axis: object, x: Array) -> int:
    if not isinstance(axis, int | numbers.Integral) or not -x.ndim <= int(axis) < x.ndim:
        advice = "" if x.ndim else "; give it one with reshape(1)"
        raise HetpsError(f"an array of shape {x.shape} has no axis {axis!r}{advice}")
    return int(axis) % x.ndim


def _checked_counts(given: Any, ranks: int, rows: int | None) -> Shape:
    listed = given.tolist() if hasattr(given, "tolist") else given
    counts = tuple(map(builtin, listed)) if isinstance(listed, list | tuple | range) else ()
    if len(counts) != ranks or not all(type(count) is int and count >= 0 for count in counts):
        raise HetpsError(
            f"counts must be {ranks} whole numbers from 0 up, one for each rank, not {given!r}"
        )
    if rows not in (None, sum(counts)):
        raise HetpsError(
            f"the counts add up to {sum(counts)}, but the array has {rows} rows to split"
        )
    return counts


class Operands:
    """`x` and `out` as flat, contiguous arrays, copied only where their form requires it."""

    def __init__(
        self, task: Task, call: Call, source: Array | None, target: Array | None, device: Device
    ) -> None:
        """`device` is where the algorithm runs: that of the arrays, or the host."""
        nothing, axes = device.empty(0, task.dtype), call.axes
        if source is None or not task.collective.has.of(task.team, 1):
            source = nothing
        source = devices.to_host(source) if device is HOST else source
        self._target = nothing if target is None else target
        if axes != (0, 0):
            # Pieces travel with the axis to join them on first, so that they line up on arrival.
            self._target = np.moveaxis(self._target, axes[1], 0)
            rows = cuts(source.shape[axes[0]], task.team.size, call.counts)
            pieces = [source[(*[slice(None)] * axes[0], cut)] for cut in rows]
            source = np.concatenate(
                [np.moveaxis(piece, axes[1], 0).reshape(-1) for piece in pieces], dtype=task.dtype
            )
        self._direct = _is_plain(self._target) and device_of(self._target) is device
        self.x = (source if _is_plain(source) else source.copy()).reshape(-1)
        flat = self._target.reshape(-1) if self._direct else None
        self.out = device.empty(self._target.size, task.dtype) if flat is None else flat
        if devices.overlap(self.x, self.out) and not self._in_place(task):
            self.x = self.x.copy()

    def _in_place(self, task: Task) -> bool:
        """Whether this rank's own chunks lie in the same place in both, and no others overlap."""
        given, gotten = task.routes[task.team.rank]
        ours, theirs = self.x[given], self.out[gotten]
        same = ours.size > 0 and devices.address(ours) == devices.address(theirs)
        return same and task.collective.has is not Distribution.ROW

    def write_back(self) -> None:
        """Copies the result to the user's `out`, unless it was written there directly."""
        if not self._direct:
            self._target[...] = device_of(self._target).put(self.out).reshape(self._target.shape)


def plain_operands(
    task: Task, result: ArraySpec | None, x: Array, out: Any
) -> tuple[Array | None, Array, Array] | None:
    """The result, and `x` and `out` made flat. None if they need the care of `Operands`."""
    if not _is_plain(x):
        return None
    flat = x.ravel()
    if result is None:
        return None, flat, flat[:0]
    if out is None:
        try:
            out = device_of(x).empty(result.shape, task.dtype)
        except MemoryError:  # The other ranks must hear of it.
            return None
    elif (
        type(out) is not type(x)
        or (out.shape, out.dtype) != (result.shape, task.dtype)
        or not (device_of(out) is device_of(x) and _is_plain(out) if task.gpu else out.flags.carray)
        or (task.collective.chunks(1) if out is x else devices.overlap(x, out))
    ):
        return None
    gives = task.collective.has is not Distribution.ALL_ON_ROOT or task.team.rank == task.team.root
    return out, flat if gives else flat[:0], out.ravel()


def _is_plain(array: Array) -> bool:
    flags = array.flags
    return flags.c_contiguous and (on_gpu(array) or flags.aligned)


def like(original: object, result: Array) -> Any:
    """`result` as the kind of array that the user passed."""
    return (
        result[()] if isinstance(original, np.generic) else put_in(container_of(original), result)
    )


def put_in(container: Container, result: Array) -> Any:
    if container is Container.TENSOR:
        return as_tensor(result)
    return result.item() if container is Container.NUMBER else result
