"""What `algorithm="auto"` means: the tuned choice where there is one, and else a rule of thumb."""

import os
from collections import Counter
from pathlib import Path

import msgspec

from hetps._comm.algorithms import registry
from hetps._comm.algorithms.collective import COLLECTIVES, Collective
from hetps._comm.algorithms.task import Task
from hetps._comm.backends import mpi as library
from hetps._comm.backends import nccl
from hetps._comm.backends.gpus import GpuContext
from hetps._comm.backends.handshake import Handshake
from hetps._comm.transport.world import library_name
from hetps._core import durable
from hetps._core.devices import dtype_name
from hetps._core.errors import HetpsError, InputError
from hetps._core.text import read_text

FORMAT = 1
ANY_SIZE = 2**62

_ADVICE = "Remove it, and run `hetps bench --tune` again."
_SMALL_BYTES = 64 << 10  # Below this the number of hops counts for more than the bytes.
_FOR_LATENCY = {"all_reduce": "doubling", "reduce_scatter": "halving", "all_gather": "doubling"}


class Band(msgspec.Struct, frozen=True):
    from_bytes: int
    algorithm: str


Table = dict[str, list[Band]]
"""By collective, in rising order of size."""


class _Tuning(msgspec.Struct):
    format: int
    clusters: dict[str, Table] = {}


def tuning_path() -> Path:
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return Path(os.environ.get("HETPS_TUNING") or settings / "hetps" / "tuning.json")


def cluster_key(hosts: list[str], means: str) -> str:
    """Tuning holds for this MPI and this shape of job, whichever hosts it lands on."""
    shapes = Counter(Counter(hosts).values())
    layout = " + ".join(f"{alike} x {ranks}" for ranks, alike in sorted(shapes.items()))
    return f"{library_name()}; hosts x ranks: {layout}; {means}"


def _read() -> _Tuning:
    path = tuning_path()
    if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises if the folder is forbidden)
        return _Tuning(FORMAT)
    try:
        tuning = msgspec.json.decode(read_text(path, 16 << 20, _ADVICE), type=_Tuning)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"cannot read the tuning in {path}: {error}. {_ADVICE}") from None
    if tuning.format > FORMAT:
        raise InputError(f"the tuning in {path} is from a later hetps; upgrade, or remove it.")
    return tuning


def load(key: str) -> Table:
    table = _read().clusters.get(key, {})
    for name, bands in table.items():
        known = (
            registry.names(COLLECTIVES[name], built_in=True, gpu=True)
            if name in COLLECTIVES
            else []
        )
        for band in (band for band in bands if band.algorithm not in known):
            raise InputError(
                f"the tuning in {tuning_path()} names {band.algorithm!r} for {name!r}, which hetps "
                f"does not have. {_ADVICE}"
            )
    return {name: sorted(bands, key=lambda band: band.from_bytes) for name, bands in table.items()}


def save(key: str, table: Table) -> None:
    """Keeps what is tuned for other clusters and collectives."""
    tuning, path = _read(), tuning_path()
    tuning.clusters[key] = tuning.clusters.get(key, {}) | table
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        durable.replace(path, msgspec.json.format(msgspec.json.encode(tuning)) + b"\n")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; set HETPS_TUNING.") from None


class Chooser:
    """Its answers depend only on what all ranks agree on."""

    def __init__(self, handshake: Handshake, table: Table, gpus: GpuContext | None = None) -> None:
        """With `gpus`, it chooses for GPU buffers."""
        self._handshake, self._table, self._gpus = handshake, table, gpus

    def choose(self, task: Task, asked: str) -> str:
        name = asked
        if asked == "auto":
            bands = self._table.get(task.collective.name, ())
            tuned = (band.algorithm for band in reversed(bands) if band.from_bytes <= task.nbytes)
            name = next(tuned, registry.NCCL)
        if name == registry.NCCL:
            obstacle = self._obstacle_to_nccl(task)
            if obstacle and asked == name:
                raise HetpsError(f"{obstacle}. Or use the algorithm 'auto' or 'ring'.")
            usable = not obstacle and (asked == name or nccl.is_exact(task))
        else:
            usable = name != registry.MPI or library.supports(task)
        return name if usable else self._by_rule(task)

    def _obstacle_to_nccl(self, task: Task) -> str | None:
        if not self._gpus:
            return "NCCL takes only GPU buffers; move the arrays to a GPU"
        op = task.reduction.op if task.reduction else None
        return self._gpus.why_no_nccl or nccl.lacks(op, dtype_name(task.dtype))

    def direct_up_to(self, collective: Collective) -> int:
        """The size up to which "auto" is sure to be "direct", in shared memory."""
        bands = self._table.get(collective.name, ())
        others = (band.from_bytes for band in bands if band.algorithm != registry.DIRECT)
        return min(others, default=ANY_SIZE) - 1

    def _by_rule(self, task: Task) -> str:
        handshake, team, name = self._handshake, task.team, task.collective.name
        fits_opening = task.longest * task.dtype.itemsize <= handshake.capacity
        if not task.gpu and (handshake.shares_memory or fits_opening):
            return registry.DIRECT
        small, nested = task.nbytes < _SMALL_BYTES, 1 < len(set(team.hosts)) < team.size
        if small:
            liked = ["two-level-tree"] * nested + [_FOR_LATENCY.get(name, "tree")]
        else:
            liked = ["two-level"] * nested + ["ring", "server"]
        known = registry.names(task.collective)
        return next(each for each in [*liked, "pairwise"] if each in known)
