"""A collective call on which the ranks agree, in terms of flat arrays and chunks."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from hetps._comm.algorithms.collective import Collective, Distribution, Team
from hetps._comm.algorithms.reductions import Reduction
from hetps._core.ranges import split_evenly

NOTHING = slice(0, 0)


@dataclass(frozen=True, eq=False)
class Task:
    """One collective to run: all that a backend needs to know, except the arrays."""

    collective: Collective
    team: Team
    dtype: np.dtype[Any]
    lengths: tuple[int, ...]
    """The elements in each chunk. There is one chunk where an algorithm may cut as it likes."""
    reduction: Reduction | None = None
    gpu: bool = False

    @cached_property
    def nbytes(self) -> int:
        """The size of the call, as nccl-tests counts it."""
        ranks = self.team.size if self.collective.has is Distribution.ROW else 1
        return sum(self.lengths) * self.dtype.itemsize // ranks

    @cached_property
    def longest(self) -> int:
        return max(self.lengths)

    @property
    def wire_dtype(self) -> np.dtype[Any]:
        """What messages carry: partial results are not rounded to a 16-bit dtype."""
        return self.reduction.dtype if self.reduction else self.dtype

    @property
    def contributors(self) -> int:
        return self.collective.contributors(self.team)

    def cut_into(self, chunks: int) -> tuple[int, ...]:
        """The lengths of the chunks, for a plan that has this many."""
        if chunks == len(self.lengths):
            return self.lengths
        return tuple(piece.stop - piece.start for piece in split_evenly(self.lengths[0], chunks))

    def spans(self, distribution: Distribution, lengths: tuple[int, ...]) -> dict[int, slice]:
        """Where this rank's chunks lie in its x, or in its out."""
        held = distribution.of(self.team, len(lengths))
        edges = pairwise(accumulate((lengths[chunk] for chunk in held), initial=0))
        return {chunk: slice(*edge) for chunk, edge in zip(held, edges, strict=True)}

    @cached_property
    def routes(self) -> list[tuple[slice, slice]]:
        """For each rank, this one included: the part of x that it wants, and its part of out."""
        has, wants, chunks = self.collective.has, self.collective.wants, len(self.lengths)
        in_x, in_out = self.spans(has, self.lengths), self.spans(wants, self.lengths)

        def common(mine: dict[int, slice], theirs: range) -> slice:
            shared = mine if len(mine) < len(theirs) else theirs
            return next((mine[c] for c in shared if c in mine and c in theirs), NOTHING)

        peers = (self.team._replace(rank=rank) for rank in range(self.team.size))
        theirs = ((wants.of(peer, chunks), has.of(peer, chunks)) for peer in peers)
        return [(common(in_x, wanted), common(in_out, held)) for wanted, held in theirs]

    @cached_property
    def places(self) -> list[slice]:
        """Where x lies among all of the chunks, laid end to end; and then each piece of out."""
        edges, chunks = [*accumulate(self.lengths, initial=0)], len(self.lengths)
        has, wants = (
            each.of(self.team, chunks) for each in (self.collective.has, self.collective.wants)
        )
        pieces = [wants] if wants.step == 1 else [range(c, c + 1) for c in wants]
        return [slice(edges[run.start], edges[run.stop]) for run in (has, *pieces)]

    def routes_from(self, start: int, width: int) -> list[tuple[slice, slice]]:
        """Of each route, at most `width` elements from `start` on."""

        def part(span: slice) -> slice:
            return slice(span.start + start, min(span.stop, span.start + start + width))

        return [(part(given), part(gotten)) for given, gotten in self.routes]
