"""Starts ranks on this machine, for a command that was not started by a launcher."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Sequence

from hetps._errors import HetpsError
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


def python_on_ranks(ranks: int, arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The command and the environment that run Python with `arguments` on that many ranks."""
    mpiexec = find_mpiexec()
    if mpiexec is None:
        raise HetpsError(f"there is no mpiexec to start {ranks} ranks with. {GET_AN_MPI}")
    environment = _OPEN_MPI_DEFAULTS | dict(os.environ)
    return [mpiexec, "-n", str(ranks), sys.executable, *arguments], environment


def launch(ranks: int, words: Sequence[str]) -> int:
    """Runs `hetps WORDS` on that many ranks, and returns its exit status."""
    # -P: a folder called hetps where the user stands must not hide the installed package.
    command, environment = python_on_ranks(ranks, ["-P", "-m", "hetps", *words])
    sys.stdout.flush()
    # In a session of its own the launcher hears each signal once, from here.
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=end_with_parent,
    ) as job:
        numbers = (signal.SIGINT, signal.SIGTERM)
        previous = [signal.signal(number, lambda *_: job.terminate()) for number in numbers]
        try:
            status = job.wait()
        finally:
            for number, handler in zip(numbers, previous, strict=True):
                signal.signal(number, handler)
    return status if status in (0, 2) else 1
