"""The kernel's source on the host's threads under ThreadSanitizer, and the lowering for it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from hetps._comm.algorithms import registry
from hetps._comm.algorithms.built_in import ALGORITHMS
from hetps._comm.algorithms.collective import COLLECTIVES, Team
from hetps._comm.algorithms.plan import Plan, Step
from hetps._comm.backends.gpu import backend, primitives
from hetps._comm.backends.gpu.primitives import Space

import gpus


def sanitized(*arguments):
    library = subprocess.check_output(["c++", "-print-file-name=libtsan.so"], text=True).strip()
    if not Path(library).is_absolute():
        pytest.skip("this compiler has no ThreadSanitizer")
    settings = {
        "LD_PRELOAD": library,
        "TSAN_OPTIONS": "halt_on_error=1",
        "STANDIN_CXXFLAGS": "-fsanitize=thread",
        "STANDIN_THREADS": "2",
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [sys.executable, Path(__file__).with_name("kernel_cases.py"), *arguments]
    variables = os.environ | gpus.ENVIRONMENT | settings
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    if "unexpected memory mapping" in result.stderr:
        pytest.skip("this ThreadSanitizer is too old for Linux's randomized addresses")
    return result


@pytest.mark.slow
@gpus.needs_standin
def test_every_op_dtype_and_boundary_equals_numpy_without_a_race():
    result = sanitized()
    assert result.returncode == 0, result.stderr
    assert "equal NumPy's" in result.stdout


@pytest.mark.slow
@gpus.needs_standin
@pytest.mark.parametrize(
    ("fault", "findings"),
    [
        ("no release", ["data race"]),
        ("no acquire", ["data race"]),
        ("no barrier", ["data race"]),
        ("no flag", ["data race", "wrong on rank"]),
        ("no wait for a free slot", ["data race", "wrong on rank"]),
    ],
)
def test_a_removed_fence_or_flag_is_caught(fault, findings):
    result = sanitized("512", fault)
    assert result.returncode != 0
    assert any(finding in result.stderr for finding in findings), result.stderr


def fused(name, algorithm, ranks):
    teams = [Team(rank, ranks, 0, (0,) * ranks) for rank in range(ranks)]
    plans = [registry.plan_for(COLLECTIVES[name], algorithm, team) for team in teams]
    return primitives.fuse(plans, COLLECTIVES[name], teams[0])


def test_the_ring_has_nccls_primitives_and_touches_each_element_once():
    shapes = [
        ([o.space.name for o in each.sources], [o.space.name for o in each.targets])
        for each in fused("all_reduce", "ring", 4)[2]
    ]
    assert shapes == [
        (["X"], ["TO_PEER"]),
        *[(["X", "FROM_PEER"], ["TO_PEER"])] * 2,
        (["X", "FROM_PEER"], ["TO_PEER", "OUT"]),
        *[(["FROM_PEER"], ["TO_PEER", "OUT"])] * 2,
        (["FROM_PEER"], ["OUT"]),
    ]


@pytest.mark.parametrize("ranks", [5, 16])
def test_every_built_in_algorithm_fits_the_fifos(ranks):
    for name, algorithms in ALGORITHMS.items():
        assert all(fused(name, algorithm, ranks) for algorithm in algorithms)
    teams = [Team(rank, ranks, 0, (0,) * ranks) for rank in range(ranks)]
    for kind in (kind for kind in COLLECTIVES.values() if not kind.is_scan):
        assert not primitives.deadlocks([primitives.one_hop(kind, team) for team in teams])


def test_the_levels_within_a_host_fit_however_many_hosts_there_are():
    team = Team(9, 80, 0, tuple(rank // 4 for rank in range(80)))
    for name in ("all_reduce", "reduce_scatter", "all_gather", "broadcast"):
        assert len(backend._phases(COLLECTIVES[name], "two-level", team, (8, 9, 10, 11))) == 2
    assert not backend._phases(COLLECTIVES["all_reduce"], "ring", team, (8, 9, 10, 11))


def test_a_plan_that_sends_more_than_a_fifo_holds_is_run_in_groups_of_chunks():
    kind, team, chunks = COLLECTIVES["all_reduce"], Team(0, 2, 0, (0, 0)), range(12)
    plans = [Plan(12, [Step("send", chunks, n), Step("reduce", chunks, n)]) for n in (1, 0)]
    whole = [primitives._fused(plans[n].steps, n, chunks, chunks) for n in (0, 1)]
    assert primitives.deadlocks(whole)
    grouped = primitives.fuse(plans, kind, team)[0]
    assert [each.chunk for each in grouped[:6]] == [0, 4, 8] * 2
    assert sum(Space.OUT in (o.space for o in each.targets) for each in grouped) == 12
    endless = [Plan(1, [*[Step("send", 0, n)] * 5, *[Step("reduce", 0, n)] * 5]) for n in (1, 0)]
    assert primitives.fuse(endless, kind, team) == []
