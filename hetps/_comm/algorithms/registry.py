"""Algorithms by name: the built-in ones, and those that users add."""

import functools
import re
from collections.abc import Iterable

from hetps._comm.algorithms import checker
from hetps._comm.algorithms.built_in import ALGORITHMS
from hetps._comm.algorithms.collective import Collective, Team, collective_named
from hetps._comm.algorithms.plan import Algorithm, Plan
from hetps._core.errors import HetpsError

DIRECT, MPI, NCCL = "direct", "mpi", "nccl"
_RESERVED = ("auto", "hetps", "gloo", DIRECT, MPI, NCCL)

_registered: dict[tuple[str, str], Algorithm] = {}


def register_algorithm(
    collective: str, name: str, algorithm: Algorithm, sizes: Iterable[int] = checker.SIZES
) -> None:
    """Proves `algorithm` right for these numbers of ranks, and offers it as `algorithm=name`.

    `algorithm` takes a team, with `rank`, `size`, `root` and `hosts`, and returns that rank's
    `Plan`. Register it on every rank. It is proved again for each team that really uses it.
    """
    kind = collective_named(collective)
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise HetpsError(f"name the algorithm in small letters, digits, - and _, not {name!r}")
    if name in _RESERVED or name in names(kind):
        raise HetpsError(f"the name {name!r} is taken for {collective}; choose another")
    checker.prove(kind, algorithm, sizes)
    _registered[collective, name] = algorithm


def names(collective: Collective, built_in: bool = False, gpu: bool = False) -> list[str]:
    added = (name for of, name in _registered if of == collective.name and not built_in)
    return [DIRECT, *ALGORITHMS[collective.name], *added, MPI, *[NCCL] * gpu]


@functools.lru_cache(maxsize=256)
def plan_for(collective: Collective, name: str, team: Team) -> Plan:
    if algorithm := _registered.get((collective.name, name)):
        checker.check(collective, algorithm, team)
        return algorithm(team)
    return ALGORITHMS[collective.name][name](team)
