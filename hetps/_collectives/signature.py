"""What a rank passed to a collective, so that ranks that disagree get an error and not a hang.

Calls open by exchanging a 64-bit digest. The words behind it travel only if the digests differ.
"""

import functools
import hashlib
from collections import defaultdict
from typing import NamedTuple

from hetps._errors import MismatchError

_MULTIPLIER = 0x9E3779B97F4A7C15
_RANKS_LISTED = 8


class Signature(NamedTuple):
    call: str
    """The call and all its arguments but the shape."""
    shape: tuple[int, ...] | None = None

    def digest(self) -> int:
        """`fold_shape` in _native.c does the same."""
        digest = _digest_text(self.call)
        for length in self.shape or ():
            digest = (digest + length + 1) * _MULTIPLIER % 2**64
            digest ^= digest >> 32
        return digest

    def __str__(self) -> str:
        return self.call if self.shape is None else f"{self.call} with shape {self.shape}"


@functools.lru_cache(maxsize=1024)
def _digest_text(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


@functools.lru_cache(maxsize=1024)
def all_reduce_call(op: str, algorithm: str, dtype: object) -> str:
    return f"all_reduce(op={op!r}, algorithm={algorithm!r}) of {dtype}"


def mismatch(calls: list[str]) -> MismatchError:
    """The error for ranks that made these calls, in rank order."""
    callers = defaultdict(list)
    for rank, call in enumerate(calls):
        callers[call].append(str(rank))
    lines = ["the ranks disagree; every rank must make the same call:"]
    for call, ranks in callers.items():
        more = f" and {len(ranks) - _RANKS_LISTED} more" if len(ranks) > _RANKS_LISTED else ""
        noun = "rank" if len(ranks) == 1 else "ranks"
        lines.append(f"  {noun} {', '.join(ranks[:_RANKS_LISTED])}{more}: {call}")
    return MismatchError("\n".join(lines))
