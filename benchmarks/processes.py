"""Finds a job's processes, on Linux."""

import contextlib
from pathlib import Path


def environment_of(process):
    with contextlib.suppress(OSError):
        return (process / "environ").read_bytes().split(b"\0")
    return []


def ranks_under(pid):
    """The ranks that a process has started, each with its folder in /proc."""
    with contextlib.suppress(OSError):
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                process, names = Path("/proc", child), (b"PMI_RANK=", b"OMPI_COMM_WORLD_RANK=")
                ranks = [each for each in environment_of(process) if each.startswith(names)]
                yield from (
                    [(int(ranks[0].partition(b"=")[2]), process)] if ranks else ranks_under(child)
                )
