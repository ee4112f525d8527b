"""Reads a cluster file, and refuses one that is incomplete or inconsistent."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import pairwise
from pathlib import Path

from msgspec.structs import asdict, replace

from hetps._core.errors import InputError
from hetps._formats import toml
from hetps._formats.cluster import FORMAT, Cluster, DeviceKind, check_known
from hetps._formats.job import MAX_RANKS

_ADVICE = "`hetps profile JOB` writes a cluster file, and `hetps init cluster` an example."
_SPEED = '{bandwidth = "10 Gbit/s", latency = "20 us"}'


def load(path: Path) -> Cluster:
    """The checked cluster, with one entry per host: `count = 2` becomes NAME-1 and NAME-2."""
    tables = toml.read(path, _ADVICE)
    try:
        if {"kind", "host", "format"}.isdisjoint(map(str.lower, tables)):
            raise InputError(f"a cluster needs a [[kind]] and a [[host]]; {_ADVICE}")
        return _checked(toml.convert(tables, Cluster, FORMAT, _ADVICE))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _checked(cluster: Cluster) -> Cluster:
    if sum(host.count * max(1, len(host.devices)) for host in cluster.host) > MAX_RANKS:
        raise InputError(f"it has over {MAX_RANKS:,} devices or hosts, the most that a job takes.")
    hosts = tuple(
        replace(host, name=host.name + f"-{number}" * (host.count > 1), count=1)
        for host in cluster.host
        for number in range(1, host.count + 1)
    )
    kinds = _distinct("kind", (kind.name for kind in cluster.kind))
    for kind in cluster.kind:
        _check_kind(kind)
    for host in cluster.host:
        check_known(sorted(host.devices), kinds, f"host {host.name} has the unknown kind")
    if not any(host.devices for host in hosts):
        raise InputError(f'no host has a device; give one devices = ["{cluster.kind[0].name}"].')
    cluster = replace(cluster, host=hosts)
    _check_links(cluster)
    return cluster


def _distinct(what: str, names: Iterable[str]) -> Collection[str]:
    counts = Counter(names)
    for name in (name for name, times in counts.items() if times > 1):
        raise InputError(f"there is more than one {what} {name}; rename or remove one.")
    return counts.keys()


def _check_kind(kind: DeviceKind) -> None:
    if not (profile := kind.profile):
        if not kind.flops:
            raise InputError(
                f'kind {kind.name} has no speed; give it flops = "10 TFLOP/s", or measure it with '
                "`hetps profile`."
            )
        return
    rows = (asdict(layer).values() for layer in (profile.stage, *profile.layer))
    series = (figures for row in rows for figures in row if isinstance(figures, tuple))
    if any(a >= b for a, b in pairwise(profile.batch_sizes)) or any(
        len(figures) != len(profile.batch_sizes) for figures in series
    ):
        raise InputError(
            f"the profile of kind {kind.name} needs rising batch_sizes, and one figure for each in "
            "every list; run `hetps profile` again."
        )


def _check_links(cluster: Cluster) -> None:
    names = _distinct("host", (host.name for host in cluster.host))
    linked = sorted(name for link in cluster.link for name in link.between)
    check_known(linked, names, "a link has the unknown host")
    pairs = set(_distinct("link", (" to ".join(sorted(k.between)) for k in cluster.link)))
    for link in (link for link in cluster.link if link.between[0] == link.between[1]):
        raise InputError(f"a link joins {link.between[0]} to itself; use the host's `inside`.")
    for host in cluster.host:
        # Even a lone device needs one, to reach a server on its own host.
        if host.devices and not host.inside:
            raise InputError(
                f"host {host.name} lacks the link between its ranks; add inside = {_SPEED}."
            )
        for other in () if host.network else names:
            if other != host.name and " to ".join(sorted((host.name, other))) not in pairs:
                raise InputError(
                    f"the link between {host.name} and {other} is missing; give both hosts network "
                    f'= {_SPEED}, or add a [[link]] with between = ["{host.name}", "{other}"].'
                )
