"""Expands job files and `--vary` options into every combination of their values."""

import hashlib
import math
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from hetps._core.errors import InputError
from hetps._core.text import legible, spelling
from hetps._formats.job import Job
from hetps._train import job_file

SEED = "train.seed"
MOST_RUNS = 10_000


class Point(msgspec.Struct):
    """One run of a sweep, as sweep.json stores it."""

    name: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_.-]{0,80}_[0-9a-f]{6}\Z")]
    """The stem of its files' names."""
    settings: dict[str, str]
    """Its value of each varied key, and under "job" its job file if there are several."""


class Variant(NamedTuple):
    """A point with its job."""

    point: Point
    job: Job | InputError
    """The job, or the error if this combination of values is invalid."""


def variants(
    paths: Sequence[Path], fixed: Sequence[str], varied: Sequence[str], seeds: int | None
) -> list[Variant]:
    """Every combination. `fixed` holds KEY=VALUE texts, and `varied` KEY=V1,V2 texts.

    Raises `InputError` for a key or a value that is invalid in all combinations.
    """
    if seeds and seeds > MOST_RUNS:
        raise InputError(f"--seeds {seeds}: a sweep takes {MOST_RUNS:,} runs; split it.")
    axes = _axes([*varied, *[f"{SEED}={','.join(map(str, range(seeds or 0)))}"] * bool(seeds)])
    stems = [path.stem for path in paths]
    jobs = {path.stem if stems.count(path.stem) == 1 else str(path): path for path in paths}
    if (runs := len(jobs) * math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(f"that makes {runs:,} runs, and a sweep takes {MOST_RUNS:,}; split it.")
    found = []
    for (label, path), values in product(jobs.items(), product(*axes.values())):
        settings = dict(zip(axes, values, strict=True))
        job: Job | InputError
        try:
            job = job_file.load(path, [*fixed, *(f"{k}={v}" for k, v in settings.items())])
        except InputError as error:
            job = error
        settings = ({"job": label} if len(jobs) > 1 or not axes else {}) | settings
        settings = {key: legible(value) for key, value in settings.items()}
        found.append(Variant(Point(_name(settings), settings), job))
    usable = {pair for p, job in found if isinstance(job, Job) for pair in p.settings.items()}
    for point, job in found:
        if isinstance(job, InputError) and not usable.issuperset(point.settings.items()):
            raise job
    return found


def _axes(varied: Sequence[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for text in varied:
        key, _, listed = (part.strip() for part in text.partition("="))
        values = [value.strip() for value in _split(listed)]
        if not all(values):
            raise InputError(f"--vary {text}: expected KEY=V1,V2, such as sync.D=0,4,32")
        if spelling(key, axes) in axes:
            raise InputError(f"{key} is varied twice; list all its values in one --vary.")
        axes[key] = list(dict.fromkeys(values))
    return axes


def _split(text: str) -> list[str]:
    """Splits at the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for token in re.findall(r"\"[^\"]*\"|'[^']*'|.", text, re.S):
        depth += (token in "[{") - (token in "]}")
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return values


def _name(settings: dict[str, str]) -> str:
    words = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in settings.items())
    digest = hashlib.sha256(repr(sorted(settings.items())).encode()).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '', words)[:80]}_{digest[:6]}"
