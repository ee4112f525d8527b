"""`hetps compare` and `hetps report`, on the three kinds of result that they read."""

import gzip
import re

import pytest

from hetps._bench import reading, table
from hetps._cli import main

from support import FORMATS

STORED = FORMATS / "benchmark-1.json"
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
IMB = """\
# Benchmarking PingPong
# #processes = 2
       #bytes #repetitions      t[usec]   Mbytes/sec
            0         1000         0.40         0.00
         1024         1000         1.00      1024.00

# Benchmarking Allgather
# #processes = 2
#----------------------------------------------------------------
       #bytes #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]
         1024         1000         2.00         3.00         2.50
         4096         1000        70.00        90.00        80.00

# All processes entering MPI_Finalize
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


def test_imb_is_matched_by_benchmark(compare):
    assert speeds(compare(NCCL, IMB)[1]) == [4, 0.25]
    assert speeds(compare(OSU, IMB)[1]) == [2, 0.5]
    assert speeds(compare(IMB, IMB)[1]) == [1, 1, 1]


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (NCCL.replace("0.11      0", "0.11      7"), "b has wrong results: 7 elements"),
        (NCCL.replace("0.11      0", "0.11 1.2e+06"), "b has wrong results: 1,200,000"),
        (NCCL.replace("0 OK", "3 FAILED"), "b has wrong results: 3"),
        (NCCL[: NCCL.index("   8192")], "b is cut off"),
        (IMB[: IMB.index("         4096")], "b is cut off"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_log_that_proves_nothing_fails(compare, log, message):
    status, text = compare(NCCL, log, "--tolerance=1000")
    assert (status, message in text) == (1, True)
    assert compare(log, NCCL, "--tolerance=1000")[0] == 1


def test_older_and_newer_columns_of_nccl_tests_are_read(tmp_path):
    stamped = re.sub(r"(?m)^( +\d.*)", r"\1  2026-01-01 10:00:00", NCCL)
    for text in NCCL.replace("none", "    "), stamped.replace("g\n", "g  timestamp\n"):
        assert read(tmp_path, text) == read(tmp_path, NCCL)


PROLOGUE = '{"job": 7}\nLoading openmpi/5.0\n2 nodes, 16 GPUs\n'
EPILOGUE = "4711\n4711 00:01:02 COMPLETED\n3 4 tasks are done\nslurmstepd: done\n"
LABELS = [
    " 0: ",
    "P1 00: ",
    "[1,0]<stdout>:",
    "[prterun-a-77@1,0]<stdout>: ",
    "[1,0][a:77]<stdout>: ",
    "Mon Jan  1 10:00:00 2024[1,0]<stdout>:",
    "2024-01-01T10:00:00.123Z [0] ",
    "[rank0]:",
]
SAVED = {
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "capitals": str.upper,
    "tabs": lambda text: re.sub(" +", "\t", text),
    "commas": lambda text: re.sub(r"(\d)\.(\d)", r"\1,\2", text),
    "log": lambda text: PROLOGUE + text + EPILOGUE,
} | {label: lambda text, label=label: re.sub("(?m)^", label, text) for label in LABELS}


def read(folder, content):
    (folder / "a").write_bytes(content if isinstance(content, bytes) else content.encode())
    return reading.read(folder / "a")


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("text", [NCCL, OSU, IMB], ids=["nccl", "osu", "imb"])
def test_output_reads_the_same_however_it_was_saved(tmp_path, text, save):
    assert read(tmp_path, save(text)) == read(tmp_path, text)


@pytest.mark.parametrize(
    "intruder", ["a:11:11 [0] NCCL INFO Connected\nb:12:12 [1] NCCL INFO too\n", "[1,0]<stdout>:"]
)
def test_a_row_that_was_printed_in_parts_is_put_together(tmp_path, intruder):
    assert read(tmp_path, NCCL.replace("-1  10", f"-1{intruder}  10")) == read(tmp_path, NCCL)


def test_json_is_found_within_a_log_and_after_another_program_rewrote_it(tmp_path):
    text = STORED.read_text().replace('"format": 1', '"format": 1.0').replace("float", "Float")
    assert read(tmp_path, f"Job 7 starts\n{text}{EPILOGUE}") == reading.read(STORED)


def test_each_figure_stands_beside_the_measured_limit():
    (results,) = reading.read(STORED).benchmarks
    rows = results.implementations["hetps"]
    results.limit.algbw = {row.size: 4 * row.size / row.out_of_place.time_us / 1e3 for row in rows}
    lines = [*table.summary(results)]
    assert f"# The limit is the algbw of {results.limit.what}." in lines
    for line, (size, limit) in zip(lines[-4:-1], results.limit.algbw.items(), strict=True):
        assert (line.split()[1], *line.split()[-2:]) == (str(size), f"{limit:.3g}", "25%")


def test_stored_json_opens_and_agrees_with_its_own_table(compare):
    (results,) = reading.read(STORED).benchmarks
    lines = [*table.preamble(results)]
    for name, rows in results.implementations.items():
        lines += [*table.heading(results, name), *(table.line(results, row) for row in rows)]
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
        (OSU.replace("40.00", "nan"), "b, line 6: 'nan' is not a number"),
        (OSU.replace("40.00", ""), "b, line 6: expected a size and then"),
        (OSU + "16 2\n", "b, line 7: this does not continue the table"),
        (STORED.read_text().replace('"time_us": ', '"time_us": 1e-320, "_": '), "time_us"),
        (OSU + "\r" * 2_000_000, "over 2,000,000 lines"),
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


@pytest.mark.reports
def test_the_report_draws_each_collective_and_keeps_names_as_text(tmp_path):
    (odd := tmp_path / "<b>$x_$.txt").write_text(NCCL)
    (tmp_path / "osu.txt").write_text(OSU.replace("# Size", "# Implementation: <b>$^$\n# Size"))
    (tmp_path / "odd.txt").write_text(OSU.replace("Allgather", "<b>"))
    words = ["report", STORED, odd, tmp_path / "osu.txt", FORMATS / "run-1", "--out"]
    words.insert(1, tmp_path / "odd.txt")
    assert main([*map(str, words), str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    assert re.findall("Benchmark of ([^<]+)", page) == ["&lt;b&gt;", "all_reduce", "all_gather"]
    assert "<b>" not in page
    assert main([*map(str, words), str(odd)]) == 2
    assert odd.read_text() == NCCL
