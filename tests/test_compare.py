"""`hetps compare` and `hetps report`, on the three kinds of result that they read."""

import re

import pytest

from hetps import _trace
from hetps._bench import reading, table
from hetps._cli import main
from hetps._report import series

from support import ROOT

STORED = ROOT / "tests/formats/benchmark-1.json"
# Invented figures, in the layouts of the two tools.
NCCL = """\
# Collective test starting: all_gather_perf
#  Rank  0 Group  0 Pid 11 on a device  0 [0x07] GPU
#  Rank  1 Group  0 Pid 12 on a device  1 [0x0a] GPU
#
#                                     out-of-place                  in-place
#  size  count   type  redop  root   time  algbw  busbw #wrong   time  algbw  busbw #wrong
#   (B)  (elements)                  (us) (GB/s) (GB/s)          (us) (GB/s) (GB/s)
      0      0  float   none    -1   0.20   0.00   0.00      0   0.20   0.00   0.00      0
   2048    256  float   none    -1  10.00   0.20   0.10      0   9.00   0.23   0.11      0
a:11:11 [0] NCCL INFO a line of the log
   8192   1024  float   none    -1  20.00   0.41   0.20      0  19.00   0.43   0.22    N/A
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 0.16
"""
OSU = """\

# OSU MPI Allgather Latency Test v7.4
# Datatype: MPI_CHAR.
# Size       Avg Latency(us)
1024                    5.00
4096                   40.00
"""


@pytest.fixture
def compare(tmp_path, capsys):
    def run(first, second, *flags):
        paths = [tmp_path / "a", tmp_path / "b"]
        for path, content in zip(paths, (first, second), strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["compare", *map(str, paths), *flags])
        return status, "".join(capsys.readouterr())

    return run


def speeds(text):
    return [float(speed) for speed in re.findall(r"^ .* ([\d.]+)x", text, re.M)]


def test_osus_sizes_per_rank_are_matched_with_whole_sizes(compare):
    assert speeds(compare(NCCL, OSU)[1]) == [2, 0.5]
    assert speeds(compare(OSU, NCCL)[1]) == [0.5, 2]


@pytest.mark.parametrize(("tolerance", "status"), [("99", 1), ("100%", 0)])
def test_a_size_slower_than_the_tolerance_fails(compare, tolerance, status):
    assert compare(NCCL, OSU, "--tolerance", tolerance)[0] == status


@pytest.mark.parametrize(
    "saved",
    [
        NCCL.replace("\n", "\r\n").encode("utf-16"),
        NCCL.encode("utf-8-sig"),
        re.sub("(?m)^", "0: ", NCCL),
        re.sub("(?m)^", "[1,0]<stdout>:", NCCL),
        re.sub(" +", "\t", NCCL),
        re.sub(r"(\d)\.(\d)", r"\1,\2", NCCL),
    ],
    ids=["powershell", "bom", "srun", "mpirun", "tabs", "commas"],
)
def test_output_reads_the_same_however_it_was_saved(compare, saved):
    assert speeds(compare(NCCL, saved)[1]) == [1, 1]


def test_stored_json_opens_and_agrees_with_its_own_table(compare):
    results = reading.read(STORED)
    lines = [*table.preamble(results)]
    for name, rows in results.implementations.items():
        lines += [*table.heading(name), *(table.line(results, row) for row in rows)]
        lines += table.footer(results, name)
    text = "\n".join([*lines, *table.summary(results)])
    assert speeds(compare(STORED.read_text(), text, "--impl", "mpi")[1]) == [1, 1, 1]
    assert speeds(compare(*[STORED.read_text()] * 2, "--impl", "mpi,hetps")[1])[0] == 7.86


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (NCCL.replace("20.00", "fast"), "b, line 11: 'fast' is not a number"),
        (NCCL[: NCCL.index("  19.00")], "b, line 11: the row has 9 columns"),
        (NCCL + OSU.replace("Allgather", "Alltoall"), "b, line 15: a second benchmark"),
        ("", "b, line 1: the file ends without a table"),
        ('{\n"format": 1,\n]', "b, line 3: not the JSON"),
        ('{"format": 99}', "later hetps"),
        ('{"a":' * 100_000, "not the JSON"),
        (OSU.replace("Allgather", "Allreduce"), "all_gather and the other all_reduce"),
        (NCCL.replace("float", "half"), "in common"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_compared_gets_its_line_and_the_reason(compare, content, message):
    status, text = compare(NCCL, content)
    assert status == 2
    assert message in text


def test_the_report_draws_each_collective_and_keeps_names_as_text(tmp_path):
    (odd := tmp_path / "<b>$x_$.txt").write_text(NCCL)
    (tmp_path / "osu.txt").write_text(OSU)
    words = ["report", STORED, odd, tmp_path / "osu.txt", ROOT / "tests/formats/run-1", "--out"]
    assert main([*map(str, words), str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    assert re.findall("Benchmark of (\\w+)", page) == ["all_reduce", "all_gather"]
    assert "<b>" not in page
    assert main([*map(str, words), str(odd)]) == 2
    assert odd.read_text() == NCCL


def test_work_within_a_wait_is_counted_once(tmp_path):
    spans = [("forward", 0, 1), ("update", 2, 3), ("wait for weights", 1, 5)]
    events = b"".join(_trace.span(0, *span) for span in spans)
    (tmp_path / "trace.json").write_bytes(_trace.opening(["stage"]) + events + _trace.CLOSING)
    (spent,) = series.timeline(tmp_path, range(1)).seconds
    assert spent == {"forward": 1, "update": 1, "wait for weights": 3}
