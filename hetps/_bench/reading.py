"""Reads results: hetps's JSON, or what nccl-tests or the OSU benchmarks printed."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from hetps._bench.results import FORMAT, LEAST_US, MOST_US, BenchmarkResults, Row, Timing
from hetps._bench.table import IMPLEMENTATION
from hetps._bench.workload import NAMES
from hetps._core.errors import InputError
from hetps._core.text import read_text

OSU = "OSU"

_MAX_BYTES = 256 << 20
_MAX_LINES = 2_000_000
_LONGEST_LINE = 1000  # No table's is longer.
_ADVICE = "Name a benchmark's JSON or printed output."

# What launchers and log collectors put before each line.
_LABELS = re.compile(
    r"""(?:\s*+(?:
        (?:P\d+\ +)?\d+:(?=\s|$)                            # srun --label
      | (?:\[[^][]*\]){1,3}<std(?:out|err)>:                # mpirun --tag-output
      | \[?\d{4}-\d\d-\d\d[T\ ][\d:.,+-]++Z?\]?(?=\s|$)     # time stamps
      | \w{3}\ \w{3}\ [\ \d]\d\ [\d:]{8}\ \d{4}(?:<stdout>:)?
      | \[[a-z]*\d+\]:?                                     # mpiexec -prepend-rank, torchrun
    )){0,4}""",
    re.VERBOSE,
)
# A launcher repeats its label within a row that was printed in parts.
_REPEATED_LABEL = re.compile(r"\[\d+,\d+\]<stdout>:|(?<=\d)\[\d+\](?= )")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_NCCL_LOG = re.compile(r":\d+:\d+ \[\d+\] NCCL INFO")
_HEADING = re.compile(r"#[ \t\xa0]*+size\b", re.IGNORECASE)
_FIGURE = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|-?nan|inf|pass|fail|n/a")


class _Head(msgspec.Struct):
    """The keys of a JSON file that say whether the rest can be read."""

    format: int
    collective: str | None = None


def known_collective(word: str) -> str | None:
    """hetps's name for what others call `alltoall_perf`, `Allreduce` or `bcast`."""
    squeezed = re.sub(r"[-_]|(perf|block)$", "", word.lower()).replace("bcast", "broadcast")
    return next((name for name in NAMES if name.replace("_", "") == squeezed), None)


def read(path: Path) -> BenchmarkResults:
    """The results in a file of any of these kinds. Raises `InputError` if it has none."""
    text = read_text(path, _MAX_BYTES, _ADVICE)
    if (lines := text.count("\n", 0, -1) + 1) > _MAX_LINES:
        raise InputError(f"{path} has over {_MAX_LINES:,} lines; keep those around the table.")
    opening = None if _HEADING.search(text) else re.search(r"^[ \t]*+\{", text, re.MULTILINE)
    results = _from_json(text, opening.start(), path) if opening else _from_text(text, path)
    results.implementations = {name: rows for name, rows in results.implementations.items() if rows}
    if not results.implementations:
        raise InputError(
            f"{path}, line {lines}: the file ends without a table of "
            "results. Expected the JSON of `hetps bench`, or the output of nccl-tests or OSU."
        )
    return results


def _from_json(text: str, start: int, path: Path) -> BenchmarkResults:
    # Blank lines replace those before it, so that errors have the right line number.
    text = "\n" * text.count("\n", 0, start) + text[start : text.rfind("}", start) + 1 or None]
    try:
        head = msgspec.json.decode(text, type=_Head, strict=False)
        if head.format > FORMAT:
            raise InputError(f"{path} is from a later hetps; upgrade to read it.")
        if head.collective == "links":
            raise InputError(f"{path} is a survey of links; name the results of a collective.")
        results = msgspec.json.decode(text, type=BenchmarkResults, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        offset = re.search(r"byte (\d+)", str(error))
        line = text.encode()[: int(offset[1]) if offset else None].count(b"\n") + 1
        # A value of the wrong type is named by its key instead.
        where = f", line {line}" if offset or "truncated" in str(error) else ""
        raise InputError(f"{path}{where}: not the JSON of `hetps bench`: {error}") from None
    for row in (row for rows in results.implementations.values() for row in rows):
        row.type, row.op = (word and word.strip().lower() for word in (row.type, row.op))
    return results


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields numbered lines as the benchmark printed them, without launchers' labels and logs."""
    hosts, begun = set(), ""
    for number, raw in enumerate(text.split("\n"), 1):
        plain = _LABELS.sub("", _COLOUR.sub("", raw[:_LONGEST_LINE]), count=1)
        line = " ".join(_REPEATED_LABEL.sub(" ", plain).split())
        if host := re.match(r"# ?rank .*?\bon (\S+)", line, re.IGNORECASE):
            hosts.add(host[1])
        log = _NCCL_LOG.search(line)
        ahead = line[: log.start()] if log else line
        if not line or (log and " " not in ahead):
            continue
        # NCCL logs into the middle of a row, with no space before its host's name.
        if log and (cut := next((n for n in range(len(ahead)) if ahead[n:] in hosts), 0)):
            if ahead[0].isdecimal():
                begun = f"{begun}{ahead[:cut]} "[:_LONGEST_LINE]
            continue
        yield number, begun + line
        begun = ""
    yield number, begun


def _from_text(text: str, path: Path) -> BenchmarkResults:
    results = BenchmarkResults(collective=None, ranks=None, implementations={})
    name, ranks = None, set()
    columns: list[str] = []
    above: list[str] = []
    for number, line in _lines(text):
        words = line.lstrip("#").lower().split()
        if title := re.match(r"#\s*(?:OSU \S+|Collective test starting:) (\S+)", line, re.I):
            name, columns = OSU if words[0] == "osu" else None, []
            collective = known_collective(title[1]) or title[1].lower()
            if results.collective not in (None, collective):
                raise InputError(
                    f"{path}, line {number}: a second benchmark; give each its own file."
                )
            results.collective = collective
        elif line.lower().startswith(IMPLEMENTATION.lower()):
            name = line[len(IMPLEMENTATION) :]
        elif line.startswith("#") and words[:1] == ["rank"]:
            ranks.update(words[1:2])
        elif line.startswith("#") and words[:1] == ["size"] and words[1:2] != ["(b)"]:
            columns, above = words, []
        elif words[:2] == ["avg", "bus"]:
            columns = []
        elif columns and not line.startswith("#") and _is_row(words, columns, above):
            is_nccl = "busbw" in columns
            try:
                row = _nccl_row(words, columns) if is_nccl else _osu_row(words, columns, above)
            except ValueError as error:
                raise InputError(f"{path}, line {number}: {error}: {line[:120]!r}") from None
            above = words
            tool = name or ("nccl-tests" if is_nccl else OSU)
            results.implementations.setdefault(tool, []).extend([row] if row else [])
    results.ranks = len(ranks) or None
    return results


def _is_row(words: list[str], columns: list[str], above: list[str]) -> bool:
    """Whether a line is a row of the table, perhaps damaged, and not a line of some log."""
    if not words or not re.fullmatch(r"\d{1,18}", words[0]):
        return False
    if "busbw" in columns:
        return all(word.isdecimal() for word in words[:2])
    # OSU's table has no last line, but its sizes double.
    times, rest = divmod(int(words[0]), int(above[0]) or 1) if above else (0, 0)
    follows = times > 1 and times.bit_count() == 1 and not rest
    return follows or (len(words) > 1 and all(map(_FIGURE.fullmatch, words)))


def _positive(word: str) -> float:
    try:
        value = float(word.replace(",", "."))
    except ValueError:
        value = math.nan
    if not LEAST_US <= value <= MOST_US:
        raise ValueError(f"{word!r} is not a number from {LEAST_US:g} to {MOST_US:g}")
    return value


def _nccl_row(words: list[str], columns: list[str]) -> Row | None:
    times = [n for n, column in enumerate(columns) if column in ("time", "cputime")]
    if len(words) != len(columns) or not times:
        raise ValueError(f"the row has {len(words)} columns where the heading has {len(columns)}")
    if int(words[0]) == 0:
        return None
    cells = dict(zip(columns, words, strict=True))
    timings = [Timing(_positive(words[n])) for n in times]
    op = None if cells.get("redop") == "none" else cells.get("redop")
    root = int(cells.get("root", -1))
    return Row(int(words[0]), int(words[1]), cells.get("type"), op, root, *timings[:2])


def _osu_row(words: list[str], columns: list[str], above: list[str]) -> Row | None:
    heading = " ".join(columns[1:4])
    if len(words) < 2 or not re.search("latency|mb/s", heading):
        raise ValueError("expected a size and then a latency or a bandwidth")
    if above and (len(words) != len(above) or int(words[0]) <= int(above[0])):
        raise ValueError("this does not continue the table above; remove it if it is a log's")
    size, value = int(words[0]), _positive(words[1])
    microseconds = size / value if "mb/s" in heading else value
    return Row(size, None, None, None, -1, Timing(microseconds)) if size else None
