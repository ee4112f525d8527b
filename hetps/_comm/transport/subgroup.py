"""A transport among some of another transport's ranks."""

from collections.abc import Callable, Sequence

from hetps._comm.transport.base import USER, NativeView, Ranks, Transport
from hetps._comm.transport.loop import Future
from hetps._core.devices import Array

TAGS_PER_CONTEXT = 4
"""How many conversations on one topic a subgroup may have at once."""


class SubgroupTransport(Transport):
    """Numbers `ranks` from 0, as `MPI_Comm_split` does, but takes no communication to make.

    Subgroups that have two ranks in common, and are used at once, need different `context`s.
    Context 0 shares the parent's tags.
    """

    def __init__(self, parent: Transport, ranks: Sequence[int], context: int = 0) -> None:
        self._parent, self._ranks = parent, ranks
        self._offset = USER.tag(context * TAGS_PER_CONTEXT) - USER.tag()
        self.rank, self.size, self.loop = ranks.index(parent.rank), len(ranks), parent.loop
        self.hosts = [parent.hosts[rank] for rank in ranks]

    def send(self, buffer: Array, dest: int, tag: int) -> Future[None]:
        return self._parent.send(buffer, self._ranks[dest], tag + self._offset)

    def receive(self, buffer: Array, source: int, tag: int) -> Future[None]:
        return self._parent.receive(buffer, self._ranks[source], tag + self._offset)

    def native(self) -> NativeView:
        endpoint, ranks, offset, single_copy = self._parent.native()
        return NativeView(
            endpoint, [ranks[n] for n in self._ranks], offset + self._offset, single_copy
        )

    def poll(self) -> bool:
        return self._parent.poll()

    def when(self, condition: Callable[[], bool], awaited: Ranks = tuple) -> Future[None]:
        return self._parent.when(condition, lambda: [self._ranks[rank] for rank in awaited()])
