"""A collective algorithm as data: the steps that each rank takes on the chunks of an array."""

from collections.abc import Callable, Iterable
from typing import Literal

from hetps._comm.algorithms.collective import Team

Verb = Literal["send", "receive", "reduce"]


class Step:
    """One step of a `Plan`: a message to or from another rank.

    Messages between two ranks are matched in order, and both ends must name the same chunks.

    Args:
        verb: `"send"` starts sending this rank's values of the chunks, and does not wait.
            `"reduce"` waits for the peer's values, and combines them with this rank's.
            `"receive"` waits for the peer's values, and overwrites this rank's with them. It
            first waits for this rank's earlier sends of those chunks.
        chunks: The index of the chunk that the message carries, or several indices.
        peer: The rank at the other end.
    """

    __slots__ = ("chunks", "peer", "verb")

    def __init__(self, verb: Verb, chunks: int | Iterable[int], peer: int) -> None:
        self.verb, self.peer = verb, peer
        self.chunks = tuple(chunks) if isinstance(chunks, Iterable) else (chunks,)

    def __repr__(self) -> str:
        return f"Step({self.verb!r}, {list(self.chunks)}, {self.peer})"


class Plan:
    """One rank's part in a collective algorithm: the steps that it takes, in order.

    The array is divided into numbered parts called chunks. A plan names only their indices, so
    one plan serves every size and dtype. `register_algorithm` checks that it is correct.

    Args:
        chunks: The number of chunks, which must be the same on every rank. All-reduce, reduce
            and broadcast may use any number. All-to-all has `size * size`, of which chunk
            `i * size + j` goes from rank i to rank j. The others have one for each rank.
        steps: This rank's `Step`s.
        pipelined: Whether long chunks are cut into slices, a few of which are in flight at a
            time. That overlaps sending with reducing, and keeps the working memory small.
    """

    def __init__(self, chunks: int, steps: Iterable[Step], pipelined: bool = True) -> None:
        self.chunks, self.steps, self.pipelined = chunks, tuple(steps), pipelined


class TwoLevelPlan(Plan):
    """A plan whose steps within a host all come `before` or `after` those `between` hosts."""

    def __init__(
        self, chunks: int, before: Iterable[Step], between: Iterable[Step], after: Iterable[Step]
    ) -> None:
        self.before, self.between, self.after = tuple(before), tuple(between), tuple(after)
        super().__init__(chunks, (*self.before, *self.between, *self.after))


Algorithm = Callable[[Team], Plan]
