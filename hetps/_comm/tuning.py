"""The tuning file, in which `hetps bench --tune` keeps the fastest algorithm for each size."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec

from hetps._comm.algorithms import registry
from hetps._comm.algorithms.collective import COLLECTIVES
from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import meet, together
from hetps._comm.transport.world import library_name
from hetps._core import durable
from hetps._core.errors import InputError
from hetps._core.text import read_text

FORMAT = 1

_ADVICE = "Remove it, and run `hetps bench --tune` again."


class Band(msgspec.Struct, frozen=True):
    """A range of sizes and its fastest algorithm. It ends where the next band begins."""

    from_bytes: int
    algorithm: str


Table = dict[str, list[Band]]
"""By collective, in rising order of size."""
Tuning = dict[str, Table]
"""By `cluster_key`."""


class _TuningFile(msgspec.Struct):
    """The contents of the file."""

    format: int
    clusters: Tuning = {}


def tuning_path() -> Path:
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return Path(os.environ.get("HETPS_TUNING") or settings / "hetps" / "tuning.json")


def cluster_key(hosts: Sequence[str], means: str) -> str:
    """Names an MPI library and a layout of ranks. The tuning holds on any hosts that match."""
    shapes = Counter(Counter(hosts).values())
    layout = " + ".join(f"{alike} x {ranks}" for ranks, alike in sorted(shapes.items()))
    return f"{library_name()}; hosts x ranks: {layout}; {means}"


def _read() -> _TuningFile:
    path = tuning_path()
    if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises if the folder is forbidden)
        return _TuningFile(FORMAT)
    try:
        tuning = msgspec.json.decode(read_text(path, 16 << 20, _ADVICE), type=_TuningFile)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"cannot read the tuning in {path}: {error}. {_ADVICE}") from None
    if tuning.format > FORMAT:
        raise InputError(f"the tuning in {path} is from a later hetps; upgrade, or remove it.")
    return tuning


def load() -> Tuning:
    return _read().clusters


def table_of(tuning: Tuning, key: str) -> Table:
    """One cluster's table, checked and sorted. The other clusters' tables are not checked."""
    table = tuning.get(key, {})
    for name, bands in table.items():
        known = registry.names(COLLECTIVES[name], True, gpu=True) if name in COLLECTIVES else []
        for band in (band for band in bands if band.algorithm not in known):
            raise InputError(
                f"the tuning in {tuning_path()} names {band.algorithm!r} for {name!r}, which hetps "
                f"does not have. {_ADVICE}"
            )
    return {name: sorted(bands, key=lambda band: band.from_bytes) for name, bands in table.items()}


def shared(transport: Transport) -> Tuning:
    """Rank 0's tuning, on every rank. Other hosts' files may differ, and all must choose alike."""
    tuning = together(transport, lambda: {} if transport.rank else load())
    return transport.loop.run(meet(transport, tuning, Tuning))


def save(key: str, table: Table) -> None:
    """Adds a table to the file, and keeps what is tuned for other clusters and collectives."""
    tuning, path = _read(), tuning_path()
    tuning.clusters[key] = tuning.clusters.get(key, {}) | table
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        durable.replace(path, msgspec.json.format(msgspec.json.encode(tuning)) + b"\n")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; set HETPS_TUNING.") from None
