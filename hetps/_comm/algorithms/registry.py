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
    """Checks a collective algorithm of your own, and makes it available as `algorithm=name`.

    Call it on every rank. The check runs the plans on symbols in place of numbers, and is
    repeated for each communicator that uses the algorithm.

    Args:
        collective: The collective that it implements, such as `"all_reduce"`.
        name: A new name of lower-case letters, digits, `-` and `_`, starting with a letter.
        algorithm: A function that takes a team and returns one rank's `Plan`. The team has the
            attributes `rank`, `size`, `root` and `hosts`. `hosts[r]` is a number that rank r
            shares with the other ranks on its host.
        sizes: The numbers of ranks to check it for.

    Raises:
        HetpsError: The collective is unknown, or the name is invalid or taken. Or a plan is
            wrong: it deadlocks, loses an input, counts one twice, or would give the ranks
            different bits.
    """
    kind = collective_named(collective)
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise HetpsError(f"name the algorithm in small letters, digits, - and _, not {name!r}")
    if name in _RESERVED or name in names(kind):
        raise HetpsError(f"the name {name!r} is taken for {collective}; choose another")
    checker.prove(kind, algorithm, sizes)
    _registered[collective, name] = algorithm


def names(collective: Collective, built_in: bool = False, gpu: bool = False) -> list[str]:
    """The names of a collective's algorithms. `built_in` omits users', and `gpu` adds NCCL."""
    added = (name for of, name in _registered if of == collective.name and not built_in)
    if collective.is_scan:
        return [*ALGORITHMS[collective.name], *added]
    return [DIRECT, *ALGORITHMS[collective.name], *added, MPI, *[NCCL] * gpu]


@functools.lru_cache(maxsize=256)
def plan_for(collective: Collective, name: str, team: Team) -> Plan:
    """This rank's plan. A user's algorithm is first checked for this very team."""
    if algorithm := _registered.get((collective.name, name)):
        checker.check(collective, algorithm, team)
        return algorithm(team)
    return ALGORITHMS[collective.name][name](team)
