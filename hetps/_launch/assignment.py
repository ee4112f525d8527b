"""Gives each rank the role that suits the host and the device on which it was started.

A scheduler names the hosts only at launch. So a job's hosts are labels, and are matched here with
the real ones, by their numbers of ranks and by the names of their hardware.
"""

import platform
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hetps._core.devices import gpu
from hetps._core.devices.cuda import count_gpus
from hetps._core.errors import InputError, count
from hetps._formats.job import Job
from hetps._formats.roles import role_names


class RankInfo(NamedTuple):
    """The host and the hardware that one rank finds."""

    host: str
    processor: str
    gpus: list[tuple[str, str]]
    """The identity and the model name of each GPU that it sees."""


class Assignment(NamedTuple):
    """A role, with the device that it needs or has been given."""

    number: int
    """The role's rank in the job's own order."""
    device: str
    hardware: str = ""
    """Words that the device's model name must contain."""


def inspect_host(host: str, for_gpus: bool) -> RankInfo:
    gpus = []
    with suppress(InputError):  # A server's host needs none. A stage says so when it binds one.
        gpus = [(gpu(n).identity, gpu(n).model) for n in range(count_gpus() if for_gpus else 0)]
    return RankInfo(host, processor_name(), gpus)


def processor_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return platform.machine()


def assign_roles(job: Job, infos: Sequence[RankInfo]) -> tuple[list[Assignment], str | None]:
    """The role and the device of each of the launcher's ranks, and perhaps a note for the user.

    It finds a bipartite matching between the job's labels and the real hosts.
    """
    roles = _roles(job)
    found: dict[str, list[int]] = defaultdict(list)
    for rank, info in enumerate(infos):
        found[info.host].append(rank)
    planned: dict[str, list[Assignment]] = defaultdict(list)
    labels, note = job.hosts or [info.host for info in infos], None
    if len(found) == 1 and len(set(labels)) > 1:
        note = f"the job is for {len(set(labels))} hosts, but all its ranks are on this one"
        labels = [infos[0].host] * len(labels)
    for role, label in zip(roles, labels, strict=True):
        planned[label].append(role)

    taken: dict[str, tuple[str, dict[int, Assignment]]] = {}

    def place(label: str, tried: set[str]) -> bool:
        """Moves the labels placed before it, if that makes room. A host of its name comes first."""
        for host in sorted(found, key=lambda host: (not _same_host(host, label), host in taken)):
            if host in tried or not (fitted := _within_host(planned[label], found[host], infos)):
                continue
            tried.add(host)
            if host not in taken or place(taken[host][0], tried):
                taken[host] = label, fitted
                return True
        return False

    for label in sorted(planned, key=lambda label: not any(_same_host(h, label) for h in found)):
        if not place(label, set()):
            raise InputError(_explain(label, planned[label], found, infos))
    by_rank = {rank: role for _, fitted in taken.values() for rank, role in fitted.items()}
    return [_on_its_host(job, by_rank[rank], info) for rank, info in enumerate(infos)], note


def _roles(job: Job) -> list[Assignment]:
    stages = [
        (device, job.plan.hardware.get(kind, ""))
        for worker in job.workers
        for device, kind in zip(worker.each("devices"), worker.each("kinds"), strict=True)
    ]
    servers = [(job.sync.device, "")] * (job.sync.servers or 0)
    return [Assignment(number, *each) for number, each in enumerate(stages + servers)]


def _within_host(
    roles: list[Assignment], ranks: list[int], infos: Sequence[RankInfo]
) -> dict[int, Assignment] | None:
    """Matches one host's ranks with roles, or returns None if they do not fit.

    Rank 0 keeps role 0: it has read the job, and it writes the run's folder.
    """
    if len(roles) != len(ranks) or (roles[0].number == 0) != (ranks[0] == 0):
        return None
    fitted, used = {}, set()
    for role in sorted(roles, key=lambda role: (role.number > 0, not role.hardware)):
        free = [rank for rank in ranks if rank not in fitted and (rank == 0) == (role.number == 0)]
        candidates = (
            (rank, device, identity)
            for rank in free
            for device, identity in _suitable_devices(role, infos[rank])
            if identity is None or identity not in used
        )
        if not (chosen := next(candidates, None)):
            return None
        fitted[chosen[0]] = role._replace(device=chosen[1])
        used.add(chosen[2])
    return fitted


def _suitable_devices(role: Assignment, info: RankInfo) -> list[tuple[str, str | None]]:
    """The devices here that suit the role, and for a GPU of a named kind, its identity."""
    prefix, slash, device = role.device.rpartition("/")
    if not role.hardware or device == "cpu":
        return [(role.device, None)] if _has_words(info.processor, role.hardware) else []
    return [
        (f"{prefix}{slash}cuda:{index}", identity)
        for index, (identity, name) in enumerate(info.gpus)
        if device in ("cuda", f"cuda:{index}") and _has_words(name, role.hardware)
    ]


def _on_its_host(job: Job, role: Assignment, info: RankInfo) -> Assignment:
    wanted, _, device = role.device.rpartition("/")
    if wanted and not _same_host(wanted, info.host):
        raise InputError(
            f"{role_names(job)[role.number]} belongs on {wanted.lower()}, but rank {role.number} "
            f"runs on {info.host}; give the launcher the hosts in the order of --dry-run."
        )
    return role._replace(device=device)


def _same_host(one: str, other: str) -> bool:
    return one.lower().partition(".")[0] == other.lower().partition(".")[0]


def _has_words(name: str, words: str) -> bool:
    """Compares whole words, so that an A10 is not taken for an A100."""
    has, wanted = (set(re.findall(r"[a-z0-9]+", text.lower())) for text in (name, words))
    return wanted <= has


def _explain(
    label: str, roles: list[Assignment], found: dict[str, list[int]], infos: Sequence[RankInfo]
) -> str:
    def tally(names: list[str]) -> str:
        return ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))

    needs = count(len(roles), "rank") + ", rank 0 among them" * (roles[0].number == 0)
    if hardware := [role.hardware for role in roles if role.hardware]:
        needs += f", with {tally(hardware)}"
    lines = [f"the ranks did not land as planned. Host {label} of the job needs {needs}, but:"]
    for host, ranks in list(found.items())[:16]:
        gpus = dict(gpu for rank in ranks for gpu in infos[rank].gpus)
        has = tally([*gpus.values()]) or infos[ranks[0]].processor
        lines.append(f"  {host} has {count(len(ranks), 'rank')} from rank {ranks[0]} on, and {has}")
    lines.append(
        "Launch with the host file or the Slurm script of `hetps plan`, or plan for these hosts. "
        "To run on other hardware, add --set 'plan.hardware={}'."
    )
    return "\n".join(lines)
