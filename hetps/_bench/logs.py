"""Reads what hetps, nccl-tests, the OSU benchmarks or the Intel MPI Benchmarks printed."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from hetps._bench.names import known_benchmark
from hetps._bench.results import LEAST_US, MOST_US, BenchmarkResults, Row, Timing
from hetps._bench.table import IMPLEMENTATION, ORDER
from hetps._core.errors import InputError

NCCL_TESTS, OSU, IMB = "nccl-tests", "OSU", "IMB"

_LONGEST_LINE = 1000  # No table's is longer.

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
HEADING = re.compile(r"#[ \t\xa0]*+(size|bytes)\b", re.IGNORECASE)
_STAMP = re.compile(r" (timestamp|\d{4}-\d\d-\d\d [\d:]{8})$", re.IGNORECASE)
_FIGURE = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|-?nan|inf|pass|fail|n/a")


def parse(text: str, path: Path) -> list[BenchmarkResults]:
    """Only a log of IMB holds several benchmarks."""
    is_imb = re.search(r"#[ \t\xa0]*+repetitions", text, re.IGNORECASE)
    return _from_imb(text, path) if is_imb else [_from_table(text, path)]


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


def _from_table(text: str, path: Path) -> BenchmarkResults:
    results = BenchmarkResults(collective=None, ranks=None, implementations={})
    name, ranks = None, set()
    tool = ""
    columns: list[str] = []
    above: list[str] = []
    for number, line in _lines(text):
        words = _STAMP.sub("", line).lstrip("#").lower().split()
        if title := re.match(r"#\s*(?:OSU \S+|Collective test starting:) (\S+)", line, re.I):
            name, columns = OSU if words[0] == "osu" else None, []
            collective = known_benchmark(title[1]) or title[1].lower()
            if results.collective not in (None, collective):
                raise InputError(
                    f"{path}, line {number}: a second benchmark; give each its own file."
                )
            results.collective = collective
        elif line.lower().startswith(IMPLEMENTATION.lower()):
            name = line[len(IMPLEMENTATION) :]
        elif line.lower().startswith(ORDER.lower()):
            results.implementations |= {each: [] for each in line[len(ORDER) :].split(", ")}
        elif line.startswith("#") and words[:1] == ["rank"]:
            ranks.update(words[1:2])
        elif line.startswith("#") and words[:1] == ["size"] and words[1:2] != ["(b)"]:
            columns, above, results.is_cputime = words, [], "cputime" in words
        elif words[:4] == ["out", "of", "bounds", "values"] or words[:2] == ["avg", "bus"]:
            if words[0] == "out" and words[-1] == "failed":
                results.wrong_in_footer[tool] = int(words[-2]) if words[-2].isdecimal() else 1
            columns = []
        elif columns and not line.startswith("#") and _is_row(words, columns, above):
            is_nccl = "busbw" in columns
            try:
                row = _nccl_row(words, columns) if is_nccl else _osu_row(words, columns, above)
            except ValueError as error:
                raise InputError(f"{path}, line {number}: {error}: {line[:120]!r}") from None
            above = words
            tool = name or (NCCL_TESTS if is_nccl else OSU)
            results.implementations.setdefault(tool, []).extend([row] if row else [])
    results.ranks, results.is_cut_off = len(ranks) or None, "busbw" in columns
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
    if columns[3:4] == ["redop"] and words[3:] and _FIGURE.fullmatch(words[3]):
        words = [*words[:3], "none", *words[3:]]  # Older versions leave it blank.
    if len(words) != len(columns) or not times:
        raise ValueError(
            f"the row has {len(words)} columns where the heading has {len(columns)}, as in a log "
            "that is cut off"
        )
    if int(words[0]) == 0:
        return None
    cells = dict(zip(columns, words, strict=True))
    wrongs = [words[n] for n, column in enumerate(columns) if column == "#wrong"] or ["n/a"] * 2
    timings = [
        Timing(_positive(words[n]), wrong=_count(w)) for n, w in zip(times, wrongs, strict=False)
    ]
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


def _from_imb(text: str, path: Path) -> list[BenchmarkResults]:
    """IMB repeats a benchmark on ever more ranks. The last table of each is kept."""
    found: dict[str, BenchmarkResults] = {}
    name, ranks, columns, rows, has_ended = "", None, list[str](), list[Row](), False
    for number, line in _lines(text):
        words = line.lower().replace("#", " ").split()
        if words[:1] == ["benchmarking"] and words[1:]:
            name, columns = known_benchmark(words[1]) or words[1], []
        elif processes := re.match(r"# ?#processes = (\d{1,9})", line, re.IGNORECASE):
            ranks = int(processes[1])
        elif "repetitions" in words[:2]:
            columns, rows, has_ended = words, [], False
            found[name] = BenchmarkResults(
                collective=name, ranks=ranks, implementations={IMB: rows}
            )
        elif "mpi_finalize" in words:
            columns, has_ended = [], True
        elif len(words) == len(columns) > 0 and all(map(_FIGURE.fullmatch, words)):
            cells = dict(zip(columns, words, strict=True))
            time = next((cells[n] for n in ("t_avg[usec]", "t[usec]") if n in cells), None)
            try:
                if time and ((size := int(cells.get("bytes", 0))) or name == "barrier"):
                    timing = Timing(_positive(time), wrong=_count(cells.get("defects")))
                    rows.append(Row(size, None, None, None, -1, timing))
            except ValueError as error:
                raise InputError(f"{path}, line {number}: {error}: {line[:120]!r}") from None
    for results in found.values():
        results.is_cut_off = not has_ended
    return [*found.values()]


def _count(word: str | None) -> int | None:
    """Of wrong elements. nccl-tests prints a large count as 1.2e+06."""
    if word in (None, "n/a"):
        return None
    return 0 if re.fullmatch(r"0([.,]0*)?", word) else math.ceil(_positive(word))
