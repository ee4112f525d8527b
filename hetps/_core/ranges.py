"""Splits a range of indices into consecutive pieces."""

from itertools import pairwise


def split_evenly(size: int, pieces: int) -> list[slice]:
    """Slices of `range(size)`, with the longer ones first as in `numpy.array_split`."""
    length, longer = divmod(size, pieces)
    edges = [piece * length + min(piece, longer) for piece in range(pieces + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges)]
