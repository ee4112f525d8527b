"""Finds the terminal that this process's output ends at, also from behind a launcher.

A rank's own output says nothing: MPICH always gives it a pipe, and Open MPI always a terminal.
"""

import os
from pathlib import Path

from hetps._comm.transport.world import launcher

_LAUNCHERS = ("mpiexec", "mpirun", "prterun", "orterun")


def columns() -> int | None:
    """The terminal's present width, or None if there is none on this host."""
    try:
        if not launcher():
            return os.get_terminal_size(1).columns or 80
        output = launcher_file(1)
        if not output or not str(output.readlink()).startswith(("/dev/pts/", "/dev/tty")):
            return None
        with os.fdopen(os.open(output, os.O_WRONLY | os.O_NOCTTY), "wb") as terminal:
            return os.get_terminal_size(terminal.fileno()).columns or 80
    except OSError:
        return None


def launcher_file(descriptor: int) -> Path | None:
    """A path to one of the launcher's open files, if the launcher runs on this host."""
    process = Path("/proc/self")
    try:
        while not (process / "comm").read_text().startswith(_LAUNCHERS):
            parent = (process / "stat").read_text().rpartition(")")[2].split()[1]
            process = Path("/proc", parent)
    except OSError:  # Process 0 has no folder.
        return None
    return process / f"fd/{descriptor}"
