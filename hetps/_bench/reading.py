"""Reads stored results of any kind: JSON, or printed output."""

import re
from pathlib import Path
from typing import NamedTuple

import msgspec

from hetps._bench import logs, nccl_json
from hetps._bench.acceptance import Acceptance
from hetps._bench.links import LinkSurvey
from hetps._bench.results import FORMAT, BenchmarkResults
from hetps._core.errors import InputError
from hetps._core.text import read_text

_MAX_BYTES = 256 << 20
_MAX_LINES = 2_000_000
_ADVICE = "Name a benchmark's JSON or printed output."


class Stored(NamedTuple):
    """What one file holds. An acceptance test's collectives and links are also in the first two."""

    benchmarks: list[BenchmarkResults]
    links: LinkSurvey | None = None
    acceptance: Acceptance | None = None


class _Head(msgspec.Struct):
    """The keys of a JSON file that say whether the rest can be read."""

    format: int = 0
    collective: str | None = None
    nccl_version: int | None = None


def read(path: Path) -> Stored:
    """Raises `InputError` if the file has no results."""
    text = read_text(path, _MAX_BYTES, _ADVICE)
    if (lines := text.count("\n", 0, -1) + 1) > _MAX_LINES:
        raise InputError(f"{path} has over {_MAX_LINES:,} lines; keep those around the table.")
    opening = None if logs.HEADING.search(text) else re.search(r"^[ \t]*+\{", text, re.MULTILINE)
    stored = _from_json(text, opening.start(), path) if opening else Stored(logs.parse(text, path))
    for each in stored.benchmarks:
        each.implementations = {name: rows for name, rows in each.implementations.items() if rows}
    stored.benchmarks[:] = [each for each in stored.benchmarks if each.implementations]
    if not stored.benchmarks and not stored.links:
        raise InputError(
            f"{path}, line {lines}: the file ends without a table of results. Expected the JSON "
            "of `hetps bench --json`, or a table by size from nccl-tests, OSU or IMB."
        )
    return stored


def _from_json(text: str, start: int, path: Path) -> Stored:
    # Blank lines replace those before it, so that errors have the right line number.
    text = "\n" * text.count("\n", 0, start) + text[start : text.rfind("}", start) + 1 or None]
    try:
        head = msgspec.json.decode(text, type=_Head, strict=False)
        if head.format > FORMAT:
            raise InputError(f"{path} is from a later hetps; upgrade to read it.")
        stored = _decode(text, head)
    except (msgspec.DecodeError, RecursionError) as error:
        offset = re.search(r"byte (\d+)", str(error))
        line = text.encode()[: int(offset[1]) if offset else None].count(b"\n") + 1
        # A value of the wrong type is named by its key instead.
        where = f", line {line}" if offset or "truncated" in str(error) else ""
        raise InputError(f"{path}{where}: not the JSON of `hetps bench`: {error}") from None
    tables = (rows for each in stored.benchmarks for rows in each.implementations.values())
    for row in (row for rows in tables for row in rows):
        row.type, row.op = (word and word.strip().lower() for word in (row.type, row.op))
    return stored


def _decode(text: str, head: _Head) -> Stored:
    if head.nccl_version is not None:
        return Stored([nccl_json.decode(text, logs.NCCL_TESTS)])
    if head.collective == "links":
        return Stored([], msgspec.json.decode(text, type=LinkSurvey, strict=False))
    if head.collective == "accept":
        whole = msgspec.json.decode(text, type=Acceptance, strict=False)
        return Stored(whole.collectives, whole.links, whole)
    return Stored([msgspec.json.decode(text, type=BenchmarkResults, strict=False)])
