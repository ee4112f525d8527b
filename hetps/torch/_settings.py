"""Checks the keywords of a `DistributedOptimizer`, and works out what follows from them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import structs

from hetps._comm.operands import builtin
from hetps._core.errors import HetpsError, listed, suggest
from hetps._formats import toml
from hetps._formats.job import PipelineConfig, SyncConfig
from hetps._sync.modes import MODES
from hetps._sync.modes.base import SyncMode
from hetps._sync.staleness import Staleness


class Settings(NamedTuple):
    """The keys of `[sync]`, with their mode and staleness rule, and the ranks that hold shards."""

    keys: SyncConfig
    mode: SyncMode
    rule: Staleness
    servers: list[int]


def check_settings(keywords: dict[str, Any], wave: object, hosts: Sequence[str]) -> Settings:
    """`wave` is Nm, and `hosts` has each rank's host."""
    given = {name: builtin(value) for name, value in keywords.items()}
    keys = toml.convert({"device": "auto"} | given, SyncConfig, 0, "")
    in_flight = toml.convert({"Nm": builtin(wave)}, PipelineConfig, 0, "").Nm or 1
    if not (mode := MODES.get(keys.mode or "")):
        raise HetpsError(f"there is no mode {keys.mode!r}. {suggest(keys.mode, MODES)}")
    if keys.device not in ("auto", "cpu", "cuda"):
        raise HetpsError(f'device must be "cpu" or "cuda", not {keys.device!r}')
    if keys.sharding == "local":
        raise HetpsError('sharding="local" follows the stages of a pipeline; leave it out')
    if keys.servers and not mode.needs_server:
        raise HetpsError(f'here "{keys.mode}" uses all-reduce, and no server; leave servers out')
    if keys.compress != "none" and not mode.needs_server:
        raise HetpsError(f'compress is for pushes to a server, and here "{keys.mode}" has none')
    servers = _servers(keys, hosts) if mode.needs_server else []
    keys = structs.replace(keys, servers=len(servers))
    if refusal := mode.refusal(keys):
        raise HetpsError(refusal)
    rule = replace(mode.rule(keys, in_flight, delay=1), exact=keys.deterministic)
    return Settings(keys, mode, rule, servers)


def _servers(keys: SyncConfig, hosts: Sequence[str]) -> list[int]:
    """One rank of each host, then a second of each, and so on."""
    for unknown in set(keys.hosts or ()) - set(hosts):
        raise HetpsError(f"no rank runs on {unknown!r}; the hosts are {listed(sorted({*hosts}))}")
    allowed = [rank for rank, host in enumerate(hosts) if host in (keys.hosts or [host])]
    if (keys.servers or 0) > len(allowed):
        raise HetpsError(
            f"servers={keys.servers} is more than the {len(allowed)} ranks that can hold a shard; "
            "leave it out, and each holds one"
        )
    return sorted(sorted(allowed, key=lambda n: hosts[:n].count(hosts[n]))[: keys.servers])
