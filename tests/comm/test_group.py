"""The process group: what `auto` chooses, and that training goes through it."""

import json
from functools import partial

import numpy as np
import pytest

from hetps._comm.algorithms.collective import COLLECTIVES
from hetps._comm.algorithms.task import Task
from hetps._comm.backends.handshake import MessageHandshake
from hetps._comm.backends.shared_memory import SharedMemoryHandshake
from hetps._comm.group import ProcessGroup
from hetps._comm.subgroups import plain_groups
from hetps._comm.transport.simulated import Network, Simulation
from hetps._comm.tuning import Band
from hetps._core.ranges import split_evenly
from hetps._sync import record

import reference
from support import START, Run, X, Y, assert_close, hetps, python, worker, write_job

SMALL, LARGE = 8 << 10, 1 << 20


def chosen(name, nbytes, hosts, handshake=None, **bands):
    group = ProcessGroup(Simulation(Network(hosts)).ranks[0])
    group.handshake = handshake
    group.tuning = {group.tuning_key(False): bands} if bands else {}
    chunks = COLLECTIVES[name].chunks(len(hosts)) or 1
    task = Task(COLLECTIVES[name], group.team, np.dtype("u1"), (nbytes // chunks,) * chunks)
    return group._tuned(task) or group._by_rule(task)


@pytest.mark.parametrize(
    ("name", "hosts", "small", "large"),
    [
        ("all_reduce", "abcd", "doubling", "ring"),
        ("all_reduce", "aabb", "two-level-tree", "two-level"),
        ("reduce_scatter", "abcd", "halving", "ring"),
        ("reduce_scatter", "aabb", "halving", "two-level"),
        ("all_gather", "abcd", "doubling", "ring"),
        ("broadcast", "abcd", "tree", "ring"),
        ("reduce", "abab", "two-level-tree", "two-level"),
        ("scatter", "abcd", "tree", "server"),
        ("all_to_all", "aabb", "pairwise", "pairwise"),
    ],
)
def test_auto_takes_few_hops_when_small_and_few_bytes_when_large(name, hosts, small, large):
    assert [chosen(name, nbytes, hosts) for nbytes in (SMALL, LARGE)] == [small, large]


def test_auto_is_direct_in_shared_memory_and_for_what_fits_in_the_handshake():
    transport = Simulation(Network("abcd")).ranks[0]
    boxes = SharedMemoryHandshake(transport, memoryview(bytearray(16 * 128)))
    assert chosen("all_reduce", LARGE, "aaaa", boxes) == "direct"
    messages = MessageHandshake(transport, ProcessGroup(transport).team)
    found = [chosen("all_reduce", n, "abcd", messages) for n in (64 << 10, (64 << 10) + 1)]
    assert found == ["direct", "ring"]


def test_groups_with_ranks_in_common_run_at_once_in_any_order():
    members = {"ab": (0, 1), "ab again": (0, 1), "cb": (2, 1), "all": (0, 1, 2)}

    async def program(transport):
        groups = [*plain_groups(transport, members).items()][:: (-1) ** transport.rank]
        values = {key: np.full(50_000, len(key) * 10.0**transport.rank) for key, _ in groups}

        async def halve(flat, own):
            flat[own[0]] /= 2

        await transport.loop.gather(
            group.reduce_step_gather(
                [values[key]], [split_evenly(50_000, group.size)], partial(halve, values[key])
            )
            for key, group in groups
        )
        for key, flat in values.items():
            assert (flat == len(key) * sum(10.0**rank for rank in members[key]) / 2).all()

    for seed in range(5):
        Simulation(Network("xyz", noise=2), seed).run(program)


SPY = """
import sys, hetps._cli
from hetps._comm.backends.plans import PlanBackend
prepare = PlanBackend.prepare
def noting(self, algorithm, task):
    def noted(*arrays, run=prepare(self, algorithm, task)):
        print(f"ran {task.collective.name} {algorithm}", flush=True)
        return run(*arrays)
    return noted
PlanBackend.prepare = noting
sys.exit(hetps._cli.main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.launches
@pytest.mark.parametrize(
    ("table", "plans", "algorithm"),
    [
        ({}, set(), "direct"),
        ({"reduce_scatter": "halving"}, {"reduce_scatter halving"}, "halving"),
        (
            {"all_reduce": "tree", "all_gather": "ring"},
            {"all_reduce tree", "all_gather ring"},
            "tree",
        ),
        ({"all_reduce": "mpi", "all_gather": "mpi"}, set(), "mpi"),
    ],
)
def test_bsp_sums_its_gradients_by_the_algorithm_that_the_tuning_names(
    tmp_path, tuning_key, table, plans, algorithm
):
    bands = {name: [{"from_bytes": 0, "algorithm": each}] for name, each in table.items()}
    (path := tmp_path / "tuning.json").write_text(
        json.dumps({"format": 1, "clusters": {tuning_key: bands}})
    )
    # Workers that are cut differently have several groups at once.
    job = write_job(tmp_path, [worker(2), worker(count=2)], sync={"mode": "bsp"})
    words = ["-c", SPY, "train", job, "--out", tmp_path / "run"]
    result = python(*words, ranks=4, env={"HETPS_TUNING": str(path)})
    assert result.returncode == 0, result.stderr
    assert {plan for plan in plans if f"ran {plan}" in result.stdout} == plans
    assert ("ran " in result.stdout) == bool(plans)
    run = Run(tmp_path / "run")
    additions = (each for each in record.read(run.folder) if isinstance(each, record.Addition))
    assert {each.algorithm for each in additions} == {algorithm}
    assert_close(
        run.weights, reference.delayed_descent(START, X, Y, [4] * 3, 12, lambda *_: 1, 0.05)
    )
    assert run.failures() == {}


@pytest.fixture(scope="module")
def tuning_key(tmp_path_factory):
    """As `hetps bench --tune` writes it for three ranks."""
    env = {"HETPS_TUNING": str(path := tmp_path_factory.mktemp("tuned") / "tuning.json")}
    result = hetps("bench", "--tune", "all_to_all", "--ranks=3", "-b", "1K", "-e", "1K", env=env)
    assert result.returncode == 0, result.stderr
    (key,) = json.loads(path.read_text())["clusters"]
    return key


def test_the_tuned_band_of_each_size_is_taken():
    bands = [Band(0, "tree"), Band(LARGE, "server")]
    found = [chosen("all_reduce", n, "abcd", all_reduce=bands) for n in (LARGE - 1, LARGE)]
    assert found == ["tree", "server"]
