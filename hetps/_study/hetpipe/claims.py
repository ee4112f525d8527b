"""Sets each of the paper's claims beside the studies' results."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from hetps._study.hetpipe.throughput import EQUAL, PROPORTIONAL, SPEED
from hetps._study.results import Table

_Records = Sequence[Mapping[str, Any]]
_Finding = tuple[str, bool]
"""For one model: the result in words, and whether the claim holds."""

_ABSTRACT, _REPORTED = "the abstract", "reported; not checked"
_TIME = "seconds to the target"


def _by(records: _Records, key: str, value: str) -> dict[Any, float]:
    return {each[key]: each[value] for each in records}


def _sooner(baseline: str, records: _Records) -> _Finding:
    times = _by(records, "method", _TIME)
    ours = (each for each in times if each.startswith("Nm"))
    best = min(ours, key=times.__getitem__, default="")
    if math.isinf(times[best]) or math.isinf(times[baseline]):
        return "a miss", times[best] < times[baseline]
    gain = 1 - times[best] / times[baseline]
    return f"{abs(gain):.0%} {'sooner' if gain > 0 else 'later'}, at {best}", gain > 0


def _too_small(records: _Records) -> _Finding:
    pieces = _by(records, "method", "micro-batches")
    if pieces.get(EQUAL) == 1:
        return "every device fits the model alone", False
    return "some need micro-batches alone, and none in a pipeline", pieces["ED-local"] == 1


def _nm_helps(records: _Records) -> _Finding:
    speeds = defaultdict(list)
    for each in records:
        speeds[each["hosts"]].append(each[SPEED])
    gains = [max(own) / own[0] for own in speeds.values()]
    return f"{min(gains):.1f} to {max(gains):.1f} times that at Nm = 1", min(gains) > 1.1


def _leads(other: str, margin: float, records: _Records) -> _Finding:
    speeds = _by(records, "method", SPEED)
    ratio = speeds["ED-local"] / speeds[other]
    return f"{ratio:.2f} times", ratio > margin


def _ranks(method: str, pick: Callable[..., str], records: _Records) -> _Finding:
    speeds = _by(records, "method", SPEED)
    found = pick(
        (n for n in ("NP", "ED", "ED-local", "HD") if n in speeds), key=speeds.get, default=""
    )
    return found, speeds[found] == speeds[method]


def _grows(records: _Records) -> _Finding:
    speeds = [each[SPEED] for each in records if each["method"] == "ED-local"]
    return ", ".join(f"{each:,.0f}" for each in speeds), speeds == sorted(speeds)


def _by_bound(column: str, better: int, worse: int, records: _Records) -> _Finding:
    """At the largest Nm, whether the column is lower with D = `better`."""
    values, prefix = _by(records, "method", column), records[-1]["method"].partition(",")[0]
    one, other = (values[f"{prefix}, D = {bound}"] for bound in (better, worse))
    return f"{one:.3g} against {other:.3g}".replace("inf", "a miss"), one < other


_CLAIMS: list[tuple[str, str, str, Callable[[_Records], _Finding]]] = [
    (
        "Models converge up to 49% sooner than with all-reduce",
        _ABSTRACT,
        "convergence",
        lambda records: _sooner(EQUAL, records),
    ),
    (
        "The same, against all-reduce with proportional batches",
        "not in the paper",
        "convergence",
        lambda records: _sooner(PROPORTIONAL, records),
    ),
    ("GPUs too small to train alone can take part", _ABSTRACT, "allocation", _too_small),
    ("A worker's speed rises with Nm", _REPORTED, "one-worker", _nm_helps),
    ("ED-local beats all-reduce", _REPORTED, "allocation", lambda r: _leads(EQUAL, 1, r)),
    (
        "ED-local is the best allocation",
        _REPORTED,
        "allocation",
        lambda r: _ranks("ED-local", max, r),
    ),
    ("ED-local beats ED clearly: by 10%", _REPORTED, "allocation", lambda r: _leads("ED", 1.1, r)),
    ("NP is the worst allocation", _REPORTED, "allocation", lambda r: _ranks("NP", min, r)),
    ("Each weaker host adds images/s", _REPORTED, "growth", _grows),
    (
        "D = 4 waits less than D = 0, in % of the time",
        _REPORTED,
        "convergence",
        lambda records: _by_bound("waiting, %", 4, 0, records),
    ),
    (
        "D = 4 takes fewer seconds than D = 0",
        _REPORTED,
        "convergence",
        lambda r: _by_bound(_TIME, 4, 0, r),
    ),
    (
        "D = 4 takes fewer seconds than D = 32",
        _REPORTED,
        "convergence",
        lambda r: _by_bound(_TIME, 4, 32, r),
    ),
]


def claims(tables: Sequence[Table], timing: str) -> Table:
    """The claims that these tables bear on."""
    by_name = {table.name: table.records() for table in tables}

    def rows() -> Iterator[Sequence[str]]:
        for claim, source, name, judge in _CLAIMS:
            by_model = defaultdict(list)
            for record in by_name.get(name, ()):
                by_model[record["model"]].append(record)
            findings = {}
            for model, records in by_model.items():
                with suppress(KeyError):  # A method that it needs does not fit in memory.
                    findings[model] = judge(records)
            if findings:
                holds = [model for model, (_, does) in findings.items() if does]
                verdict = (
                    "yes" if len(holds) == len(findings) else f"for {holds[0]}" if holds else "no"
                )
                result = "; ".join(f"{model}: {words}" for model, (words, _) in findings.items())
                yield claim, source, result, verdict

    heading = ["claim", "its source", "our result", "holds"]
    return Table("claims", f"The paper's claims ({timing})", heading, [*rows()])
