"""A collective algorithm as data: the steps that each rank takes on the chunks of an array."""

from collections.abc import Callable, Iterable
from typing import Literal

from hetps._comm.algorithms.collective import Team

Verb = Literal["send", "receive", "reduce"]


class Step:
    """One message, of one chunk or several.

    "send" starts sending this rank's values of the chunks, and goes on. "reduce" waits for the
    peer's values, and combines them with this rank's. "receive" overwrites this rank's with them,
    so it first waits for its earlier sends of those chunks.
    """

    __slots__ = ("chunks", "peer", "verb")

    def __init__(self, verb: Verb, chunks: int | Iterable[int], peer: int) -> None:
        self.verb, self.peer = verb, peer
        self.chunks = tuple(chunks) if isinstance(chunks, Iterable) else (chunks,)

    def __repr__(self) -> str:
        return f"Step({self.verb!r}, {list(self.chunks)}, {self.peer})"


class Plan:
    """One rank's steps on an array of `chunks` chunks.

    It says nothing of sizes. If `pipelined`, long chunks are cut into slices, and the steps run
    on a few slices at a time, so that sending overlaps reducing and working memory stays small.
    """

    def __init__(self, chunks: int, steps: Iterable[Step], pipelined: bool = True) -> None:
        self.chunks, self.steps, self.pipelined = chunks, tuple(steps), pipelined


Algorithm = Callable[[Team], Plan]
