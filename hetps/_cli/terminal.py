"""Finds the terminal that this process's output ends at, also from behind a launcher.

A rank's own output says nothing: MPICH always gives it a pipe, and Open MPI always a terminal.
"""

import os
from pathlib import Path

from hetps._transport.world import launcher

_LAUNCHERS = ("mpiexec", "mpirun", "prterun", "orterun")


def columns() -> int | None:
    """The terminal's present width, or None if there is none on this host."""
    try:
        if not launcher():
            return os.get_terminal_size(1).columns or 80
        output = _launcher_process() / "fd/1"
        if not str(output.readlink()).startswith(("/dev/pts/", "/dev/tty")):
            return None
        descriptor = os.open(output, os.O_WRONLY | os.O_NOCTTY)
        try:
            return os.get_terminal_size(descriptor).columns or 80
        finally:
            os.close(descriptor)
    except OSError:
        return None


def _launcher_process() -> Path:
    """Raises OSError on reaching process 0, which has no folder."""
    process = Path("/proc/self")
    while not (process / "comm").read_text().startswith(_LAUNCHERS):
        parent = (process / "stat").read_text().rpartition(")")[2].split()[1]
        process = Path("/proc", parent)
    return process
