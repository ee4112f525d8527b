"""Reads results: hetps's JSON, or what nccl-tests or the OSU benchmarks printed."""

import math
import re
from pathlib import Path

import msgspec

from hetps._bench.results import FORMAT, Results, Row, Timing
from hetps._bench.table import IMPLEMENTATION
from hetps._bench.workload import NAMES
from hetps._errors import InputError
from hetps._text import read_text

OSU = "OSU"

_MAX_BYTES = 256 << 20
# What srun --label, mpirun --tag-output and mpiexec -prepend-rank put before each line.
_LAUNCHER_LABEL = re.compile(r"\s*(?:\d+: |\[\d+,\d+\]<stdout>:|\[\d+\] )")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class _Head(msgspec.Struct):
    format: int
    collective: str | None = None


def known_collective(word: str) -> str | None:
    """hetps's name for what others call `alltoall_perf`, `Allreduce` or `bcast`."""
    squeezed = re.sub(r"[-_]|(perf|block)$", "", word.lower()).replace("bcast", "broadcast")
    return next((name for name in NAMES if name.replace("_", "") == squeezed), None)


def read(path: Path) -> Results:
    text = read_text(path, _MAX_BYTES, "Name a benchmark's JSON or printed output.")
    results = _from_json(text, path) if text.lstrip().startswith("{") else _from_text(text, path)
    results.implementations = {name: rows for name, rows in results.implementations.items() if rows}
    if not results.implementations:
        raise InputError(
            f"{path}, line {max(1, len(text.splitlines()))}: the file ends without a table of "
            "results. Expected the JSON of `hetps bench`, or the output of nccl-tests or OSU."
        )
    return results


def _from_json(text: str, path: Path) -> Results:
    try:
        head = msgspec.json.decode(text, type=_Head)
        if head.format > FORMAT:
            raise InputError(f"{path} is from a later hetps; upgrade to read it.")
        if head.collective == "links":
            raise InputError(f"{path} is a survey of links; name the results of a collective.")
        return msgspec.json.decode(text, type=Results)
    except (msgspec.DecodeError, RecursionError) as error:
        offset = re.search(r"byte (\d+)", str(error))
        line = text.encode()[: int(offset[1]) if offset else None].count(b"\n") + 1
        # A value of the wrong type is named by its key instead.
        where = f", line {line}" if offset or "truncated" in str(error) else ""
        raise InputError(f"{path}{where}: not the JSON of `hetps bench`: {error}") from None


def _from_text(text: str, path: Path) -> Results:
    results, name, ranks = Results(collective=None, ranks=None, implementations={}), None, set()
    columns: list[str] = []
    for number, raw in enumerate(text.splitlines(), 1):
        plain = _COLOUR.sub("", raw).replace("\N{NO-BREAK SPACE}", " ")
        line = plain[label.end() if (label := _LAUNCHER_LABEL.match(plain)) else 0 :].strip()
        words = line.lstrip("#").lower().split()
        if title := re.match(r"#\s*(?:OSU \S+|Collective test starting:) (\S+)", line, re.I):
            name, columns = OSU if words[0] == "osu" else None, []
            collective = known_collective(title[1]) or title[1].lower()
            if results.collective not in (None, collective):
                raise InputError(
                    f"{path}, line {number}: a second benchmark; give each its own file."
                )
            results.collective = collective
        elif line.startswith(IMPLEMENTATION):
            name = line.removeprefix(IMPLEMENTATION)
        elif line.startswith("#") and words[:1] == ["rank"]:
            ranks.update(words[1:2])
        elif line.startswith("#") and words[:1] == ["size"] and words[1:2] != ["(b)"]:
            columns = words
        elif words[:2] == ["avg", "bus"]:
            columns = []
        elif columns and re.match(r"\d+(\s+[-+.\d]|$)", line):
            try:
                row = (_nccl_row if "busbw" in columns else _osu_row)(words, columns)
            except ValueError as error:
                raise InputError(f"{path}, line {number}: {error}: {line[:120]!r}") from None
            tool = name or ("nccl-tests" if "busbw" in columns else OSU)
            results.implementations.setdefault(tool, []).extend([row] if row else [])
    results.ranks = len(ranks) or None
    return results


def _positive(word: str) -> float:
    try:
        value = float(word.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError(f"{word!r} is not a number above 0")
    return value


def _nccl_row(words: list[str], columns: list[str]) -> Row | None:
    times = [n for n, column in enumerate(columns) if column in ("time", "cputime")]
    if len(words) != len(columns) or not times:
        raise ValueError(f"the row has {len(words)} columns where the heading has {len(columns)}")
    if int(words[0]) == 0:
        return None
    cells, timings = (
        dict(zip(columns, words, strict=True)),
        [Timing(_positive(words[n])) for n in times],
    )
    op = None if cells.get("redop") == "none" else cells.get("redop")
    root = int(cells.get("root", -1))
    return Row(int(words[0]), int(words[1]), cells.get("type"), op, root, *timings[:2])


def _osu_row(words: list[str], columns: list[str]) -> Row | None:
    heading = " ".join(columns[1:4])
    if len(words) < 2 or not re.search("latency|mb/s", heading):
        raise ValueError("expected a size and then a latency or a bandwidth")
    size, value = int(words[0]), _positive(words[1])
    microseconds = size / value if "mb/s" in heading else value
    return Row(size, None, None, None, -1, Timing(microseconds)) if size else None
