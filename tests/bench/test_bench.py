"""`hetps bench`: its table, its verification and its thresholds."""

import json
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from hetps._bench.microbenchmarks import MICROBENCHMARKS
from hetps._bench.workload import NAMES, Case, Workload
from hetps._cli import main
from hetps._cli.values import rate

from support import ROOT, hetps, python

QUICK = ["-b", "96", "-e", "96K", "-f", "1024", "-n", "1", "-w", "0"]


def rows(text):
    return [line.split() for line in text.splitlines() if not line.startswith("#")]


@pytest.mark.launches
def test_every_collective_prints_the_table_of_nccl_tests(tmp_path):
    script = f"""
from hetps._bench import measure
from hetps._cli import main
measure._MAX_ROUNDS = 5
for name in {NAMES}:
    assert not main(["bench", name, *{QUICK}, "-r", "1", "--json", name + ".json"])
"""
    result = python("-c", script, ranks=3, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    outputs = result.stdout.split("# Collective test starting: ")[1:]
    factors = {"all_reduce": 4 / 3, "reduce": 1, "broadcast": 1, "sendrecv": 1}
    for name, output in zip(NAMES, outputs, strict=True):
        table = rows(output)[1:]
        assert [(len(row), row[0], row[8], row[12]) for row in table] == 2 * [
            (13, "96", "0", "0"),
            (13, "98304", "0", "0"),
        ]
        assert output.count("# Out of bounds values : 0 OK\n# Avg bus bandwidth    : ") == 2
        assert "hetps/mpi" in output
        assert "of limit" in output
        saved = json.loads((tmp_path / f"{name}.json").read_text())
        assert (len(saved["hosts"]), saved["versions"]["numpy"]) == (3, np.__version__)
        algbw = 98304 / saved["implementations"]["hetps"][1]["out_of_place"]["time_us"] / 1e3
        expected = [algbw, algbw * factors.get(name, 2 / 3)]
        assert list(map(float, table[-1][6:8])) == pytest.approx(expected, abs=0.0051)


@pytest.mark.launches
def test_every_type_and_op_is_verified_or_left_out_with_a_reason():
    flags = ["-b", "4", "-e", "4", "-n", "1", "-d", "all", "-o", "all", "--impl", "hetps"]
    result = hetps("bench", "all_reduce_perf", *flags, "-g", "1", "--ranks", "1")
    assert result.returncode == 0, result.stderr
    assert {(row[2], row[3]) for row in rows(result.stdout)} >= {("half", "avg"), ("int8", "prod")}
    assert "# Left out: there is no mean of int32" in result.stdout
    assert "# Left out: 4 B is less than one element" in result.stdout
    assert {row[7] for row in rows(result.stdout)} == {"0.00"}  # One rank uses no bus.


@pytest.mark.launches
def test_one_wrong_element_fails_the_benchmark(tmp_path):
    (tmp_path / "fault.py").write_text("""
from hetps import Communicator
right = Communicator.all_reduce
def faulty(self, x, *rest):
    result = right(self, x, *rest)
    if self.rank == 1 and x.size > 1000:
        result[777] += 1
    return result
Communicator.all_reduce = faulty
""")
    result = hetps("bench", "all_reduce", *QUICK, "--load", tmp_path / "fault.py")
    assert result.returncode == 1
    assert [row[8] for row in rows(result.stdout)] == ["0", "0", "0", "1"]
    assert "# Out of bounds values : 2 FAILED" in result.stdout


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_call_that_does_nothing_is_found_wrong(name, in_place):
    case = Case(name, 64, np.dtype("f4"), "sum" if "reduce" in name else None, 0, 3)
    assert any(Workload(case, rank, in_place).count_wrong() for rank in range(3))


@pytest.mark.launches
@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["all_reduce", *QUICK, "--min-busbw", "1KB/s"], 0, "0 OK"),
        (["all_reduce", *QUICK, "--min-busbw", "99999"], 1, "below the 99999 asked for"),
        (["all_reduce", *QUICK, "--min-peak-busbw=999", "--max-latency=0"], 1, "for; and the lat"),
        (["links", "--expect", "1kbit"], 0, "Verdict: OK"),
        (["links", "--expect", "99999"], 1, "1 link fell short"),
    ],
)
def test_a_floor_decides_the_exit_status(words, status, message):
    result = hetps("bench", *words)
    assert result.returncode == status
    assert message in result.stdout + result.stderr


@pytest.mark.launches
@pytest.mark.skipif(
    not shutil.which((sysconfig.get_config_var("CC") or "cc").split()[0])
    or not Path(sysconfig.get_path("include"), "Python.h").exists(),
    reason="needs a C compiler and Python's headers",
)
def test_where_there_is_a_compiler_launched_ranks_run_on_the_c_extension(tmp_path):
    """The build is optional, so a mistake in it would otherwise only make hetps slow."""
    (tmp_path / "no_python.py").write_text("""
from hetps._comm import _native
from hetps._comm.backends import handshake, plans, shared_memory
handshake.Handshake.direct = shared_memory.SharedMemoryHandshake.meet = plans.execute = None
""")
    result = hetps("bench", "all_reduce", *QUICK, "--load", tmp_path / "no_python.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("through shared memory, with the C extension") == 2


@pytest.mark.launches
def test_a_users_own_plan_is_timed():
    example = ROOT / "examples/own_algorithm.py"
    result = hetps("bench", "all_reduce", *QUICK, "--load", example, "--impl", "relay,ring")
    assert result.returncode == 0, result.stderr
    assert "relay/ring" in result.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Choose from: all_reduce, "),
        ("all_redcue", "Did you mean 'all_reduce'"),
        ("all_reduce --impl rign", "Did you mean 'ring'.*halving-doubling"),
        ("all_reduce --sizes 8", "unknown arguments.*\n.*-b SIZE"),
        ("all_reduce -b 8X", "such as 8, 64K"),
        ("all_reduce -b 2M -e 1M", "must rise"),
        ("all_reduce -b 1 -e 1G -i 1", "larger -i"),
        ("all_reduce -d float128", "choose from.*half"),
        ("all_reduce -d half", "MPI has no sum of float16; leave mpi out"),
        ("all_reduce -g 8", "start 8 ranks"),
        ("broadcast -r 2", "from 0 to 1"),
        ("all_gather -b 8 -e 8", "16 bytes per rank"),
        ("all_reduce --json missing/a.json", "cannot write"),
        ("all_reduce --expect 1", "use --min-busbw"),
        ("all_reduce -G 1", "-G .--cudagraph. can only be 0, since"),
        ("all_reduce -K 3", "needs -I 1"),
        ("latency -J a.json", "--output_file is for a collective"),
        ("latency -d half", "plain bytes"),
        ("links --minutes 1", "is for accept"),
        ("accept --tolerance 5", "needs a --baseline"),
        ("accept --baseline /nowhere.json", "nowhere.json"),
        ("links --ranks 1", "start 2 or more"),
        ("sendrecv --tune", "nothing to tune"),
    ],
)
def test_bad_flags_are_refused_with_the_way_out(capsys, words, message):
    assert main(["bench", *words.split()]) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize(
    "text", ["12.5", "12.5GB/s", "12500MB/s", "100gbit", "100 Gbps", "100Gb/s"]
)
def test_a_rate_is_read_in_bits_or_bytes(text):
    assert rate(text) == pytest.approx(12.5)


@pytest.mark.launches
def test_a_shim_takes_every_flag_of_nccl_tests_and_prints_one_table(tmp_path, capsys):
    folder = tmp_path / "a b"
    assert main(["bench", "--install-shims", str(folder)]) == 0
    flags = "-t 1 -g 2 -b 64 -e 128 -i 64 -f 1 -n 4 -m 1 -w 1 -N 2 -p 0 -c 1 -o sum -d float -r 0"
    flags += (
        " -z 0 -y 0 -T 0 -G 0 -C 0 -S 1 -J a.json -a 1 -R 0 -x 0 -D 0 -V 16 -M 0 -u 1 -I 1 -K 1"
    )
    command = [folder / "alltoall_perf", *flags.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert [(row[0], len(row)) for row in rows(result.stdout)] == 2 * [("64", 23), ("128", 23)]
    assert result.stdout.count("out-of-place") == 1
    saved = json.loads((tmp_path / "a.json").read_text())
    calls = saved["results"][0]["in_place_per_iter"]
    assert (calls["max_us"], len(saved["config"]["devices"])) == (max(calls["times_us"][1:]), 2)
    (tmp_path / "a.log").write_text(result.stdout)
    assert main(["compare", str(tmp_path / "a.log"), str(tmp_path / "a.json")]) == 0

    (folder / "gather_perf").write_bytes(b"\x7fELF")
    assert main(["bench", "--install-shims", str(folder)]) == 2
    assert (folder / "gather_perf").read_bytes() == b"\x7fELF"


@pytest.mark.launches
def test_every_microbenchmark_is_timed_and_checked(tmp_path):
    script = f"""
from hetps import Communicator
from hetps._bench import measure
from hetps._cli import main
measure._MAX_ROUNDS = 5
for name in {[*MICROBENCHMARKS]}:
    assert not main(["bench", name, *{QUICK}, "--json", name + ".json"])
receive = Communicator.recv
Communicator.recv = lambda self, source, out, tag=0: receive(self, source, None, tag)
assert main(["bench", "bandwidth", *{QUICK}]) == 1
"""
    result = python("-c", script, ranks=3, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "wrong, of hetps, hetps back, hetps both." in result.stderr
    for name in MICROBENCHMARKS:
        path = str(tmp_path / f"{name}.json")
        assert main(["compare", path, path, "--impl=mpi,hetps"]) == 0
