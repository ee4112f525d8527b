"""Starts ranks on this machine, for a command that was not started by a launcher."""

import math
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import BinaryIO, NamedTuple

from hetps._comm.transport import supervisor
from hetps._comm.transport.world import GET_AN_MPI, remove_orphaned_segments
from hetps._core.errors import HetpsError, InputError
from hetps._core.interruption import handling
from hetps._core.processes import end_with_parent
from hetps._launch import streams

_WINDING_UP_SECONDS = 60  # For the launcher to end the other ranks, once one has gone.
_OPEN_MPI_DEFAULTS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    # Version 4 and version 5 are each told not to add their own account of a failure.
    "OMPI_MCA_orte_execute_quiet": "1",
    "PRTE_MCA_prte_execute_quiet": "1",
}


def find_mpiexec() -> str | None:
    """An MPI in this environment comes first, as it does when mpi4py looks for the library."""
    beside_python = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
    return beside_python or shutil.which("mpiexec") or shutil.which("mpirun")


def python_on_ranks(
    ranks: int, arguments: Sequence[str], launcher: Sequence[str] | None = None
) -> tuple[list[str], dict[str, str]]:
    """The command and the environment that run Python with `arguments` on that many ranks."""
    if launcher and not shutil.which(launcher[0]):
        raise InputError(f"there is no program {launcher[0]} to start ranks with; check PATH.")
    mpiexec, *options = launcher or [find_mpiexec() or ""]
    if not mpiexec:
        raise HetpsError(f"there is no mpiexec to start {ranks} ranks with. {GET_AN_MPI}")
    environment = _OPEN_MPI_DEFAULTS | dict(os.environ)
    return [mpiexec, *options, "-n", str(ranks), sys.executable, *arguments], environment


class Exit(NamedTuple):
    """How a supervised job ended."""

    status: int
    signalled: bool
    """A signal to this process was passed on."""
    cut_off: bool
    """Something ended the ranks before they could agree to end."""


def launch(ranks: int, words: Sequence[str]) -> int:
    """Runs `hetps WORDS` on that many ranks, and returns its exit status."""
    return supervise(ranks, words).status


def supervise(
    ranks: int,
    words: Sequence[str],
    launcher: Sequence[str] | None = None,
    output: BinaryIO | None = None,
    is_hung: Callable[[], bool] = bool,
    is_training: Callable[[], bool] = bool,
) -> Exit:
    """Runs `hetps WORDS` on that many ranks, and waits for them.

    It passes signals on, names a rank that is killed, and leaves no process behind. The ranks write
    to `output` if that is given. The launcher is killed once `is_hung`. `is_training` speaks for
    ranks on other hosts.
    """
    # -P: a folder called hetps where the user stands must not hide the installed package.
    command, environment = python_on_ranks(ranks, ["-P", "-m", "hetps", *words], launcher)
    signalled, deadline, started = False, math.inf, time.time()
    was_hung = False

    def pass_on() -> None:
        nonlocal signalled
        signalled = True
        # Open MPI would follow a SIGTERM with SIGKILL before the ranks could save.
        saves = monitor.training or (launcher and is_training())
        job.send_signal(signal.SIGUSR1 if saves else signal.SIGTERM)

    def destination(descriptor: int) -> BinaryIO | int | None:
        """The launcher would die of a closed pipe, so only a terminal is handed down to it."""
        return output or (None if os.isatty(descriptor) else subprocess.PIPE)

    def relay() -> None:
        for descriptor, pipe in enumerate((job.stdout, job.stderr), 1):
            if pipe:
                streams.relay(pipe, descriptor)

    sys.stdout.flush()
    # In a session of its own the launcher hears each signal once, from here.
    with (
        closing(supervisor.Supervisor(ranks)) as monitor,
        subprocess.Popen(
            command,
            env=environment | {supervisor.VARIABLE: monitor.address},
            stdin=subprocess.DEVNULL,
            stdout=destination(1),
            stderr=destination(2),
            start_new_session=True,
            preexec_fn=end_with_parent,
        ) as job,
        handling(pass_on, lambda number: job.kill()),
    ):
        while job.poll() is None:
            monitor.listen(0.02)
            relay()
            if monitor.first_to_go or len(monitor.statuses) == ranks:
                deadline = min(deadline, time.monotonic() + _WINDING_UP_SECONDS)
            if time.monotonic() > deadline or (was_hung := was_hung or is_hung()):
                job.kill()
        relay()
    # A kill that comes after every rank has done its work spoils nothing.
    code = max(monitor.statuses) if len(monitor.statuses) == ranks else job.returncode
    status, cut_off = code if code in (0, 2) else 1, bool(code) and monitor.first_to_go != "ended"
    if cut_off and not monitor.training:
        remove_orphaned_segments(started)
    if (
        cut_off
        and not (signalled or was_hung)
        and (monitor.first_to_go == "killed" or job.returncode < 0)
    ):
        victim = f"the launcher, {command[0]}," if job.returncode < 0 else monitor.victim
        message = (
            f"hetps: {victim or 'a rank'} was killed, or crashed. If nobody killed it, the host "
            "may have run out of memory; `dmesg` tells.\n"
        )
        output.write(message.encode()) if output else sys.stderr.write(message)
    return Exit(status, signalled, cut_off)
