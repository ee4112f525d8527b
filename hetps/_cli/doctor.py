"""Say what this installation can do, what is wrong with it, and how to mend that."""

import argparse
import json
import os
import platform
import subprocess
from collections.abc import Iterator
from importlib import metadata
from typing import Literal

import numpy as np

from hetps import __version__
from hetps._bench import inventory
from hetps._bench.findings import Finding
from hetps._comm.communicator import Communicator, init
from hetps._comm.transport.endpoint import has_extension
from hetps._comm.transport.routes import TransferPath, bind
from hetps._comm.transport.world import allows_threads, is_first_rank, launcher, library_name
from hetps._core.devices import Array, to_host, wheels
from hetps._core.errors import HetpsError, count, listed
from hetps._core.processes import usable_memory
from hetps._core.threads import usable_cores
from hetps._data import idx
from hetps._launch.assignment import processor_name
from hetps._launch.launcher import find_mpiexec, python_on_ranks

_PROBE_SECONDS = 60

Line = tuple[Literal["ok", "note", "FAILED"], str]


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--probe", action="store_true", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    ranks = list(_try_ranks() if launcher() else _launch_probe())
    lines = [*_installation(), *ranks]
    if is_first_rank():
        text = "\n".join(f"{verdict:<7} {words}" for verdict, words in lines)
        print(json.dumps(ranks) if args.probe else text)
    return int(any(verdict == "FAILED" for verdict, _ in lines))


def describe_extension() -> str:
    if has_extension():
        return "the C extension is built"
    cure = "Install a C compiler and Python's headers, and reinstall hetps"
    if os.environ.get("HETPS_EXTENSION") == "0":
        cure = "Unset HETPS_EXTENSION"
    return f"no C extension: small collectives are many times slower. {cure}"


def examine(comm: Communicator) -> tuple[list[dict[str, str]], list[Finding]]:
    """Each rank's software, hardware and settings, with their faults and their differences."""
    hosts, gpus = comm._dispatcher.transport.hosts, comm._dispatcher.gpus
    mine = {
        "MPI": library_name(),
        "the C extension": "built" if has_extension() else "absent",
        "processor": processor_name(),
        "cores": str(len(usable_cores())),
        "memory": f"{usable_memory() / 2**30:.0f} GiB",
        "ranks": str(hosts.count(hosts[comm.rank])),
        **({"GPU": gpus.device.model} if gpus else {}),
        **inventory.software(),
    }
    by_rank = comm._dispatcher.share("doctor", mine, dict[str, str])
    findings = [Finding("note", n) for n in inventory.differences(inventory.tally(hosts, by_rank))]
    problems = comm._dispatcher.share("doctor", wheels.mismatch(), str | None)
    for problem in dict.fromkeys(filter(None, problems)):
        ranks = tuple(rank for rank, each in enumerate(problems) if each == problem)
        where = listed([*dict.fromkeys(hosts[rank] for rank in ranks)])
        findings.append(Finding("fault", f"on {where}: {problem}", ranks))
    return by_rank, findings


def _installation() -> Iterator[Line]:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("numpy", "mpi4py"))
    yield "ok", f"hetps {__version__}, Python {platform.python_version()}, {versions}"
    yield "ok", f"{count(len(usable_cores()), 'core')} usable on {platform.machine()}"
    yield "ok" if has_extension() else "note", describe_extension()
    try:
        yield "ok", f"PyTorch {metadata.version('torch')}"
    except metadata.PackageNotFoundError:
        yield "note", "no PyTorch; for jobs with model.torch: pip install torch"
    if not launcher() and (mismatch := wheels.mismatch()):
        yield "FAILED", mismatch
    try:
        yield "ok", f"Fashion-MNIST is in {idx.find('fashion-mnist', None)}"
    except HetpsError as error:
        yield "note", str(error)


def _try_ranks() -> Iterator[Line]:
    try:
        comm = init(timeout=_PROBE_SECONDS)
        total = comm.all_reduce(np.full(1 << 16, comm.rank + 1))
    except HetpsError as error:
        yield "FAILED", str(error)
        return
    hosts, handshake = len(set(comm._dispatcher.transport.hosts)), comm._dispatcher.handshake
    yield "ok", f"{library_name()} runs {count(comm.size, 'rank')} on {count(hosts, 'host')}"
    how = f", through {handshake.description}"
    yield _verdict("all-reduce", total, comm.size * (comm.size + 1) // 2, how)
    if hosts == 1 < comm.size and has_extension() and not handshake.shares_memory:
        cause = "HETPS_SHARED_MEMORY is 0, or they cannot open a memfd of rank 0's through /proc"
        yield "note", f"the ranks share no memory, so their data goes through MPI: {cause}"
    if not allows_threads():
        yield "note", "this MPI does not allow threads, so non-blocking calls will block"
    yield from _try_gpus(comm)
    _, findings = examine(comm)
    yield from (("FAILED" if each.kind == "fault" else "note", each.text) for each in findings)
    if hosts > 1 and not findings:
        yield "ok", "all hosts have the same software, hardware and settings"


def _try_gpus(comm: Communicator) -> Iterator[Line]:
    try:
        device = bind(comm._dispatcher.transport, "cuda")
    except HetpsError as error:
        yield "note", f"no GPUs: {error}"
        return
    gpus = comm._dispatcher.use_gpu(device)
    for rank, info in enumerate(gpus.routes.gpus):
        yield "ok", f"rank {rank} has {info and info.label} on {info and info.host}"
    for path, text in gpus.routes.describe():
        yield "note" if path is TransferPath.STAGED else "ok", text
    if gpus.why_no_kernel:
        yield "note", f"hetps's kernel is not used, since {gpus.why_no_kernel}"
    elif gpus.kernel:
        yield (
            "ok",
            f"hetps's kernel runs on {count(gpus.kernel.executor.fifos.channels, 'channel')}",
        )
    yield ("ok", f"NCCL {gpus.nccl.version}") if gpus.nccl else ("note", gpus.why_no_nccl)
    for algorithm in ["ring", *["nccl"] * bool(gpus.nccl)]:
        total = comm.all_reduce(device.put(np.ones(1 << 16)), algorithm=algorithm)
        yield _verdict(f"all-reduce on GPUs by {algorithm}", total, comm.size)


def _verdict(subject: str, total: Array, expected: int, how: str = "") -> Line:
    if (to_host(total) == expected).all():
        return "ok", f"{subject} works{how}"
    return "FAILED", f"{subject} gave a wrong sum{how}"


def _launch_probe() -> Iterator[Line]:
    try:
        command, environment = python_on_ranks(2, ["-P", "-m", "hetps", "doctor", "--probe"])
    except HetpsError as error:
        yield "FAILED", str(error)
        return
    yield "ok", f"the launcher is {find_mpiexec()}"
    # Both MPIs end their ranks on this variable; killing the launcher would leave them behind.
    environment["MPIEXEC_TIMEOUT"] = str(_PROBE_SECONDS)
    probe = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    reports = [line for line in probe.stdout.splitlines() if line.startswith("[[")]
    if reports:
        yield from json.loads(reports[0])
    else:
        said = (probe.stderr or probe.stdout).strip().replace("\n", os.linesep + " " * 8)
        yield "FAILED", f"two ranks did not start. The launcher said:\n{' ' * 8}{said}"
