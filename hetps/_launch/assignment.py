"""Gives each rank the role that suits the host and the device that it has landed on.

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
    """What one rank finds where it is."""

    host: str
    processor: str
    gpus: list[tuple[str, str]]
    """The identity and the name of each that it sees."""


class Assignment(NamedTuple):
    number: int
    """The rank that it has in the job's own order."""
    device: str
    hardware: str = ""


class RankAssigner(NamedTuple):
    roles: list[Assignment]
    """For each of the launcher's ranks, with the very GPU as its device."""
    note: str | None = None


def look_around(host: str, for_gpus: bool) -> RankInfo:
    gpus = []
    with suppress(InputError):  # A server's host needs none. A stage says so when it binds one.
        gpus = [(gpu(n).identity, gpu(n).model) for n in range(count_gpus() if for_gpus else 0)]
    return RankInfo(host, processor_name(), gpus)


def processor_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return platform.machine()


def assign_roles(job: Job, landings: Sequence[RankInfo]) -> RankAssigner:
    roles = _roles(job)
    found: dict[str, list[int]] = defaultdict(list)
    for rank, landing in enumerate(landings):
        found[landing.host].append(rank)
    planned: dict[str, list[Assignment]] = defaultdict(list)
    labels, note = job.hosts or [landing.host for landing in landings], None
    if len(found) == 1 and len(set(labels)) > 1:
        note = f"the job is for {len(set(labels))} hosts, but all its ranks are on this one"
        labels = [landings[0].host] * len(labels)
    for role, label in zip(roles, labels, strict=True):
        planned[label].append(role)

    taken: dict[str, tuple[str, dict[int, Assignment]]] = {}

    def place(label: str, tried: set[str]) -> bool:
        """Moves the labels placed before it, if that makes room. A host of its name comes first."""
        for host in sorted(found, key=lambda host: (not _same_host(host, label), host in taken)):
            if host in tried or not (
                assign_roles := _within_host(planned[label], found[host], landings)
            ):
                continue
            tried.add(host)
            if host not in taken or place(taken[host][0], tried):
                taken[host] = label, assign_roles
                return True
        return False

    for label in sorted(planned, key=lambda label: not any(_same_host(h, label) for h in found)):
        if not place(label, set()):
            raise InputError(_explain(label, planned[label], found, landings))
    by_rank = {
        rank: role for _, assign_roles in taken.values() for rank, role in assign_roles.items()
    }
    result = [by_rank[rank] for rank in range(len(roles))]
    return RankAssigner(
        [_on_its_host(job, *pair) for pair in zip(result, landings, strict=True)], note
    )


def _roles(job: Job) -> list[Assignment]:
    stages = [
        (device, job.plan.hardware.get(kind, ""))
        for worker in job.workers
        for device, kind in zip(worker.each("devices"), worker.each("kinds"), strict=True)
    ]
    servers = [(job.sync.device, "")] * (job.sync.servers or 0)
    return [Assignment(number, *each) for number, each in enumerate(stages + servers)]


def _within_host(
    roles: list[Assignment], ranks: list[int], landings: Sequence[RankInfo]
) -> dict[int, Assignment] | None:
    """Rank 0 keeps role 0: it has read the job, and it writes the run's folder."""
    if len(roles) != len(ranks) or (roles[0].number == 0) != (ranks[0] == 0):
        return None
    assign_roles, used = {}, set()
    for role in sorted(roles, key=lambda role: (role.number > 0, not role.hardware)):
        free = [
            rank for rank in ranks if rank not in assign_roles and (rank == 0) == (role.number == 0)
        ]
        offers = (
            (rank, device, identity)
            for rank in free
            for device, identity in _offers(role, landings[rank])
            if identity is None or identity not in used
        )
        if not (offer := next(offers, None)):
            return None
        assign_roles[offer[0]] = role._replace(device=offer[1])
        used.add(offer[2])
    return assign_roles


def _offers(role: Assignment, landing: RankInfo) -> list[tuple[str, str | None]]:
    """The devices here that suit the role, and for a GPU of a named kind, its identity."""
    prefix, slash, device = role.device.rpartition("/")
    if not role.hardware or device == "cpu":
        return [(role.device, None)] if _is_called(landing.processor, role.hardware) else []
    return [
        (f"{prefix}{slash}cuda:{index}", identity)
        for index, (identity, name) in enumerate(landing.gpus)
        if device in ("cuda", f"cuda:{index}") and _is_called(name, role.hardware)
    ]


def _on_its_host(job: Job, role: Assignment, landing: RankInfo) -> Assignment:
    wanted, _, device = role.device.rpartition("/")
    if wanted and not _same_host(wanted, landing.host):
        raise InputError(
            f"{role_names(job)[role.number]} belongs on {wanted.lower()}, but rank {role.number} "
            f"runs on {landing.host}; give the launcher the hosts in the order of --dry-run."
        )
    return role._replace(device=device)


def _same_host(one: str, other: str) -> bool:
    return one.lower().partition(".")[0] == other.lower().partition(".")[0]


def _is_called(name: str, words: str) -> bool:
    """Whole words, so that an A10 is not taken for an A100."""
    has, wanted = (set(re.findall(r"[a-z0-9]+", text.lower())) for text in (name, words))
    return wanted <= has


def _explain(
    label: str, roles: list[Assignment], found: dict[str, list[int]], landings: Sequence[RankInfo]
) -> str:
    def tally(names: list[str]) -> str:
        return ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))

    needs = count(len(roles), "rank") + ", rank 0 among them" * (roles[0].number == 0)
    if hardware := [role.hardware for role in roles if role.hardware]:
        needs += f", with {tally(hardware)}"
    lines = [f"the ranks did not land as planned. Host {label} of the job needs {needs}, but:"]
    for host, ranks in list(found.items())[:16]:
        gpus = dict(gpu for rank in ranks for gpu in landings[rank].gpus)
        has = tally([*gpus.values()]) or landings[ranks[0]].processor
        lines.append(f"  {host} has {count(len(ranks), 'rank')} from rank {ranks[0]} on, and {has}")
    lines.append(
        "Launch with the host file or the Slurm script of `hetps plan`, or plan for these hosts. "
        "To run on other hardware, add --set 'plan.hardware={}'."
    )
    return "\n".join(lines)
