"""`hetps bench`: its table, its verification, its gates and its tuning."""

import argparse
import json
import re
import shutil
import sysconfig
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetps._bench import links, tune
from hetps._bench.workload import NAMES, Case, Workload
from hetps._cli import demo, doctor, main
from hetps._cli.values import rate
from hetps._comm import tuning
from hetps._core.errors import InputError

from support import ROOT, hetps, python

FORMATS = ROOT / "tests/formats"
QUICK = ["-b", "96", "-e", "96K", "-f", "1024", "-n", "1", "-w", "0"]


def rows(text):
    return [line.split() for line in text.splitlines() if not line.startswith("#")]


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
        assert list(map(float, table[1][6:8])) == pytest.approx(expected, abs=0.0051)


def test_every_type_and_op_is_verified_or_left_out_with_a_reason():
    flags = ["-b", "4", "-e", "4", "-n", "1", "-d", "all", "-o", "all", "--impl", "hetps"]
    result = hetps("bench", "all_reduce_perf", *flags, "-g", "1", "--ranks", "1")
    assert result.returncode == 0, result.stderr
    assert {(row[2], row[3]) for row in rows(result.stdout)} >= {("half", "avg"), ("int8", "prod")}
    assert "# Left out: there is no mean of int32" in result.stdout
    assert "# Left out: 4 B is less than one element" in result.stdout
    assert {row[7] for row in rows(result.stdout)} == {"0.00"}  # One rank uses no bus.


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
    assert [row[8] for row in rows(result.stdout)] == ["0", "1", "0", "0"]
    assert "# Out of bounds values : 2 FAILED" in result.stdout


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_call_that_does_nothing_is_found_wrong(name, in_place):
    case = Case(name, 64, np.dtype("f4"), "sum" if "reduce" in name else None, 0, 3)
    assert any(Workload(case, rank, in_place).count_wrong() for rank in range(3))


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["all_reduce", *QUICK, "--min-busbw", "1KB/s"], 0, "0 OK"),
        (["all_reduce", *QUICK, "--min-busbw", "99999"], 1, "below the 99999 asked for"),
        (["links", "--expect", "1kbit"], 0, "Verdict: OK"),
        (["links", "--expect", "99999"], 1, "1 link fell short"),
    ],
)
def test_a_floor_decides_the_exit_status(words, status, message):
    result = hetps("bench", *words)
    assert result.returncode == status
    assert message in result.stdout + result.stderr


@pytest.mark.skipif(
    not shutil.which((sysconfig.get_config_var("CC") or "cc").split()[0])
    or not Path(sysconfig.get_path("include"), "Python.h").exists(),
    reason="needs a C compiler and Python's headers",
)
def test_where_there_is_a_compiler_launched_ranks_run_on_the_c_extension(tmp_path):
    """The build is optional, so a mistake in it would otherwise only make hetps slow."""
    (tmp_path / "no_python.py").write_text("""
from hetps._comm import _native, engine, medium, shared
medium.Medium.direct = shared.SharedMemory.meet = engine.execute = None
""")
    result = hetps("bench", "all_reduce", *QUICK, "--load", tmp_path / "no_python.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("through shared memory, with the C extension") == 2


@pytest.mark.skipif(not doctor.has_extension(), reason="needs the C extension")
def test_doctor_says_when_the_c_extension_is_built_but_not_used():
    result = hetps("doctor", ranks=2, env={"HETPS_SHARED_MEMORY": "0"})
    assert "the C extension is not used" in result.stdout


def test_the_demo_says_whether_the_c_extension_is_built(monkeypatch, capsys):
    args = argparse.Namespace(out="run", main=lambda words: 0)
    for built, words in ((True, "the C extension is built"), (False, "no C extension")):
        monkeypatch.setattr(doctor, "has_extension", [built].pop)
        assert demo.run(args) == 0
        assert words in capsys.readouterr().out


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


@given(st.lists(st.sampled_from("abcde"), min_size=2, max_size=12))
def test_links_are_all_timed_and_never_two_at_once_on_one_wire(hosts):
    schedule = links.rounds(hosts)
    pairs = sorted(pair for pairs in schedule for pair in pairs)
    assert pairs == [(a, b) for a in range(len(hosts)) for b in range(a + 1, len(hosts))]
    for pairs in schedule:
        ranks = [rank for pair in pairs for rank in pair]
        wires = [hosts[rank] for a, b in pairs if hosts[a] != hosts[b] for rank in (a, b)]
        assert (len(ranks), len(wires)) == (len(set(ranks)), len(set(wires)))


def verdict(hosts, is_slow):
    def link(a, b):
        speed = 0.1 if is_slow(a, b) else 9 if hosts[a] == hosts[b] else 1
        return links.LinkMeasurement((a, b), 1, (speed, speed), 2 * speed)

    every = [link(*pair) for pairs in links.rounds(hosts) for pair in pairs]
    survey = links.LinkSurvey(hosts=hosts, mpi="", versions={}, links=every, all_at_once=1)
    return list(links.blame(survey, links.slow_links(survey)))


def test_the_verdict_names_a_slow_host_or_a_slow_link_and_nothing_else():
    hosts = list("aabbccdd")
    assert verdict(hosts, lambda a, b: False) == []
    (finding,) = verdict(hosts, lambda a, b: (hosts[a] == "c") != (hosts[b] == "c"))
    assert finding.startswith("host c is slow")
    (finding,) = verdict(list("abcdefgh"), lambda a, b: (a, b) == (2, 5))
    assert finding.startswith("the link between rank 2 on c and rank 5 on f")


def test_a_stored_survey_of_links_opens():
    survey = msgspec.json.decode((FORMATS / "links-1.json").read_bytes(), type=links.LinkSurvey)
    assert [link.ranks for link in survey.links] == [(0, 1), (0, 2), (1, 2)]


def test_tuning_switches_halfway_and_only_for_a_clear_gain():
    times = {8: (1, 5), 32: (1.05, 1), 128: (3, 2), 512: (9, 2)}
    found = tune.bands({size: {"tree": a, "mpi": b} for size, (a, b) in times.items()})
    assert found == [tuning.Band(0, "tree"), tuning.Band(64, "mpi")]


def test_auto_follows_the_saved_tuning(tmp_path):
    env = {"HETPS_TUNING": str(path := tmp_path / "new/tuning.json")}
    result = hetps("bench", "--tune", "all_reduce", "-b", "1K", "-e", "1K", env=env)
    assert result.returncode == 0, result.stderr
    assert " mpi " in result.stdout
    tuning = json.loads(path.read_text())
    (table,) = tuning["clusters"].values()
    table["all_reduce"] = [
        {"from_bytes": 0, "algorithm": "direct"},
        {"from_bytes": 800, "algorithm": "mpi"},
    ]
    path.write_text(json.dumps(tuning))
    script = """
import numpy as np, hetps
from hetps._comm import library
comm, run, sizes = hetps.init(), library.run, []
library.run = lambda *args: sizes.append(args[1].nbytes) or run(*args)
for length in (99, 99, 100, 100):
    assert (comm.all_reduce(np.ones(length)) == 2).all()
assert sizes == [800, 800], sizes
"""
    result = python("-c", script, ranks=2, env=env)
    assert result.returncode == 0, result.stderr


def test_a_stored_tuning_opens_and_survives_the_tuning_of_another_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("HETPS_TUNING", str(path := tmp_path / "tuning.json"))
    path.write_bytes((FORMATS / "tuning-1.json").read_bytes())
    tuning.save("another", {"reduce": [tuning.Band(0, "tree")]})
    table = tuning.load("MPICH 5.0.2; hosts x ranks: 4 x 1; MPI messages")
    assert [band.algorithm for band in table["all_reduce"]] == ["direct", "doubling", "ring"]
    path.write_text(path.read_text().replace("tree", "bush"))
    with pytest.raises(InputError, match=r"'bush'.*Remove it"):
        tuning.load("another")
