"""What a test of a cluster found, and the verdict that follows from it."""

from collections.abc import Iterable
from typing import Literal

import msgspec

Verdict = Literal["ok", "failed", "unsure"]


class Finding(msgspec.Struct, frozen=True):
    """A "fault" fails the cluster. A "doubt" could not be judged. A "note" changes nothing."""

    kind: Literal["fault", "doubt", "note"]
    text: str
    ranks: tuple[int, ...] = ()
    """Those that may be to blame."""


def verdict(findings: Iterable[Finding]) -> Verdict:
    kinds = {each.kind for each in findings}
    return "failed" if "fault" in kinds else "unsure" if "doubt" in kinds else "ok"


def suspect_ranks(findings: Iterable[Finding]) -> list[int]:
    return sorted({rank for each in findings if each.kind == "fault" for rank in each.ranks})
