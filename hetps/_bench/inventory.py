"""What each host has installed and set, and how the hosts differ in it."""

import os
import platform
import resource
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import metadata

from hetps._core.errors import listed

Inventory = dict[str, dict[str, list[str]]]
"""For each subject and each value of it, the hosts where some rank has that value."""

_PACKAGES = ("hetps", "numpy", "mpi4py", "torch", "cupy-cuda12x", "cupy-cuda13x")
_VARIABLES = ("HETPS_", "NCCL_", "UCX_", "FI_", "OMP_NUM_THREADS")
_ABSENT = "none"


def software() -> dict[str, str]:
    """This process's versions, limits and variables."""
    found = {"Python": platform.python_version(), "kernel": platform.release()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)  # RDMA needs a high one.
    found["limit on locked memory"] = "unlimited" if locked < 0 else f"{locked >> 10:,} KiB"
    return found | variables()


def variables() -> dict[str, str]:
    """Those that affect communication. The rest of the environment may hold secrets."""
    return {
        name: value.encode(errors="replace").decode()
        for name, value in sorted(os.environ.items())
        if name.startswith(_VARIABLES) and name != "HETPS_SUPERVISOR"
    }


def tally(hosts: Sequence[str], by_rank: Sequence[Mapping[str, str]]) -> Inventory:
    inventory: Inventory = {}
    for subject in dict.fromkeys(key for each in by_rank for key in each):
        having: dict[str, dict[str, None]] = defaultdict(dict)
        for host, facts in zip(hosts, by_rank, strict=True):
            having[facts.get(subject, _ABSENT)][host] = None
        inventory[subject] = {value: [*names] for value, names in having.items()}
    return inventory


def differences(inventory: Inventory) -> Iterator[str]:
    """The rarest value of a subject comes first."""
    for subject, values in inventory.items():
        if len(values) > 1:
            ranked = sorted(values.items(), key=lambda each: len(each[1]))
            parts = [f"{value} on {listed(hosts)}" for value, hosts in ranked]
            yield f"{subject} differs: {'; '.join(parts[:6])}" + "; and more" * (len(parts) > 6)
