"""What each collective means: the chunks that a rank starts with, and those it must end with.

The checker, the executor and the other backends all work from this one table.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from hetps._core.errors import HetpsError, suggest


class Team(NamedTuple):
    """The ranks that take part in a collective, as one of them sees it. An algorithm's input."""

    rank: int
    size: int
    root: int
    hosts: tuple[int, ...]
    """For each rank, a number that it shares with the ranks on its host."""
    order: tuple[int, ...] = ()
    """The ranks in the order of the best ring, if one is known to be better than their own."""


class Distribution(Enum):
    """Which chunks each rank holds, before a collective or after it."""

    ALL = auto()
    ALL_ON_ROOT = auto()
    ALL_BUT_ON_FIRST = auto()
    OWN = auto()
    """Chunk number `rank`."""
    ROW = auto()
    """Of a square of chunks, in which chunk `i * size + j` goes from rank i to rank j."""
    COLUMN = auto()

    def of(self, team: Team, chunks: int) -> range:
        """The chunks of `team.rank`, out of `chunks` in all."""
        rank, size = team.rank, team.size
        match self:
            case Distribution.OWN:
                return range(rank, rank + 1)
            case Distribution.ROW:
                return range(rank * size, (rank + 1) * size)
            case Distribution.COLUMN:
                return range(rank, size * size, size)
            case Distribution.ALL_BUT_ON_FIRST:
                return range(chunks if rank else 0)
        return range(chunks if self is Distribution.ALL or rank == team.root else 0)


@dataclass(frozen=True, eq=False)
class Collective:
    """A collective, defined by the chunks that each rank has before it and wants after it."""

    name: str
    has: Distribution
    wants: Distribution
    reduces: bool = False
    is_scan: bool = False

    def contributors(self, team: Team) -> int:
        """How many ranks, from rank 0 on, may have a part in this rank's result."""
        return team.rank + (self.wants is Distribution.ALL) if self.is_scan else team.size

    @property
    def rooted(self) -> bool:
        return Distribution.ALL_ON_ROOT in (self.has, self.wants)

    def chunks(self, ranks: int) -> int | None:
        """How many chunks there must be, or None if an algorithm may choose."""
        if self.has is Distribution.ROW:
            return ranks * ranks
        return ranks if Distribution.OWN in (self.has, self.wants) else None


KINDS = (
    Collective("all_reduce", Distribution.ALL, Distribution.ALL, reduces=True),
    Collective("reduce", Distribution.ALL, Distribution.ALL_ON_ROOT, reduces=True),
    Collective("reduce_scatter", Distribution.ALL, Distribution.OWN, reduces=True),
    Collective("broadcast", Distribution.ALL_ON_ROOT, Distribution.ALL),
    Collective("scatter", Distribution.ALL_ON_ROOT, Distribution.OWN),
    Collective("gather", Distribution.OWN, Distribution.ALL_ON_ROOT),
    Collective("all_gather", Distribution.OWN, Distribution.ALL),
    Collective("all_to_all", Distribution.ROW, Distribution.COLUMN),
    Collective("scan", Distribution.ALL, Distribution.ALL, reduces=True, is_scan=True),
    Collective("exscan", Distribution.ALL, Distribution.ALL_BUT_ON_FIRST, True, is_scan=True),
)
"""The C extension knows a collective by its index here."""
COLLECTIVES = {collective.name: collective for collective in KINDS}


def collective_named(name: str) -> Collective:
    if name not in COLLECTIVES:
        raise HetpsError(f"there is no collective {name!r}. {suggest(name, COLLECTIVES)}")
    return COLLECTIVES[name]
