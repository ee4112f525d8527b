"""What every kind of benchmark prints and records."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec

from hetps import __version__
from hetps._bench import results
from hetps._collectives.communicator import Communicator
from hetps._transport.world import is_first_rank, library_name


def say(*lines: str) -> None:
    if is_first_rank() and lines:
        print(*lines, sep="\n", flush=True)


def facts(comm: Communicator) -> dict[str, Any]:
    versions = {"hetps": __version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("numpy", "mpi4py")}
    return {"hosts": comm._engine.transport.hosts, "mpi": library_name(), "versions": versions}


def save(comm: Communicator, path: Path | None, found: msgspec.Struct) -> None:
    comm._engine.together(lambda: results.write(path, found) if path and is_first_rank() else None)
