"""Tracks whether, in the mode "groups", every worker's updates keep reaching every other."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class GroupSettings:
    """How many workers a group has, and how long some workers may stay disconnected."""

    size: int
    patience: int
    """After this many groups that leave some workers apart, each group must join two components."""


class ConnectedComponents:
    """The components of the graph in which workers that shared a group are connected.

    The graph is cleared whenever it connects all active workers.
    """

    def __init__(self, workers: int, patience: int) -> None:
        self._workers, self._patience = workers, patience
        self._start_again()

    def _start_again(self) -> None:
        self._component, self._groups = list(range(self._workers)), 0

    def apart(self, workers: Collection[int]) -> bool:
        return len({self._component[worker] for worker in workers}) > 1

    def must_join(self, active: Collection[int]) -> bool:
        return self._groups >= self._patience and self.apart(active)

    def note(self, members: Collection[int], active: Collection[int]) -> None:
        joined = {self._component[member] for member in members}
        self._component = [min(joined) if each in joined else each for each in self._component]
        self._groups += 1
        if not self.apart(active):
            self._start_again()
