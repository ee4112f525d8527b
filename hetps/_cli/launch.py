"""Starts ranks on this machine, for a command that was not started by a launcher."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from typing import BinaryIO

from hetps._api.interruption import handling
from hetps._errors import HetpsError, InputError
from hetps._processes import end_with_parent
from hetps._transport.world import GET_AN_MPI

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


def launch(ranks: int, words: Sequence[str]) -> int:
    """Runs `hetps WORDS` on that many ranks, and returns its exit status."""
    status, _ = supervise(ranks, words)
    return status if status in (0, 2) else 1


def supervise(
    ranks: int,
    words: Sequence[str],
    launcher: Sequence[str] | None = None,
    output: BinaryIO | None = None,
) -> tuple[int, bool]:
    """The launcher's exit status, and whether a signal to this process was passed on to it."""
    # -P: a folder called hetps where the user stands must not hide the installed package.
    command, environment = python_on_ranks(ranks, ["-P", "-m", "hetps", *words], launcher)
    signalled = False

    def pass_on(number: int, frame: object) -> None:
        nonlocal signalled
        signalled = True
        job.terminate()

    sys.stdout.flush()
    # In a session of its own the launcher hears each signal once, from here.
    with (
        subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=end_with_parent,
        ) as job,
        handling(pass_on),
    ):
        return job.wait(), signalled
