"""What every kind of benchmark prints and records."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from hetps import __version__
from hetps._bench import results
from hetps._bench.findings import Finding, verdict
from hetps._comm.communicator import Communicator
from hetps._comm.transport.world import is_first_rank, library_name


def say(*lines: str) -> None:
    if is_first_rank() and lines:
        print(*lines, sep="\n", flush=True)


def say_findings(findings: list[Finding]) -> None:
    """The faults come last, next to the verdict."""
    for kind in ("note", "doubt", "fault"):
        say(*(f"# {kind.title()}: {each.text}" for each in findings if each.kind == kind))
    say(f"# Verdict: {verdict(findings).upper()}")


def facts(comm: Communicator) -> dict[str, Any]:
    """The hosts, devices and versions that are recorded with the results."""
    versions = {"hetps": __version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("numpy", "mpi4py")}
    devices = ["cpu"] * comm.size
    if gpus := comm._dispatcher.gpus:
        devices = [info.label for info in gpus.routes.gpus if info]
        versions["cupy"] = gpus.device.cupy.__version__
        versions |= {"nccl": gpus.nccl.version} if gpus.nccl else {}
    hosts = comm._dispatcher.transport.hosts
    return {"hosts": hosts, "devices": devices, "mpi": library_name(), "versions": versions}


def missing(names: list[str], comm: Communicator) -> dict[str, str]:
    """Those of `names` that cannot run on these ranks, each with the reason."""
    gpus, reasons = comm._dispatcher.gpus, {}
    if gpus and not gpus.nccl:
        reasons["nccl"] = gpus.why_no_nccl
    if gpus and not all(info and info.aware for info in gpus.routes.gpus):
        reasons["mpi"] = (
            "this MPI does not say that it takes GPU buffers; if it does take them, set "
            "HETPS_CUDA_AWARE_MPI=1"
        )
    return {name: reasons[name] for name in names if name in reasons}


def transfer_paths(comm: Communicator) -> str:
    """How the data moves between these ranks, in words."""
    gpus = comm._dispatcher.gpus
    paths = gpus.routes.pairs() if gpus else ()
    words = " and ".join(path.value for path in paths) or comm._dispatcher.handshake.description
    return words + " (by the kernel)" * bool(gpus and gpus.kernel)


def save(comm: Communicator, path: Path | None, found: object) -> None:
    """Writes the results on the first rank. If that fails, all ranks raise."""
    file = path if is_first_rank() else None
    comm._dispatcher.together(lambda: results.write(file, found) if file else None)
