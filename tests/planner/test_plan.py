"""The search for a job."""

import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetps._cli import main
from hetps._core.units import Bytes
from hetps._formats import cluster_file
from hetps._planner import fitting, groupings
from hetps._planner.plan import Constraints, plan
from hetps._train import job_file
from hetps._train.simulate import prepare_simulation

from support import KINDS, ROOT, WIRE, Run, assert_close, simulated, write_cluster, write_job

HETPIPE = ROOT / "hetps/_study/hetpipe"
DEEP = {"sizes": [5, *[64] * 5, 3], "init": None}
ENDLESS = {"train": None, "test": None, "name": "synthetic", "shape": [5], "classes": 3}


def planned(folder, cluster=None, constraints=None, **tables):
    keys = {"model": DEEP, "data": ENDLESS, "train": {"steps": 60, "batch_size": 32}} | tables
    cluster = cluster_file.load(write_cluster(folder, **cluster or {}))
    return plan(
        job_file.load(write_job(folder, **keys)), cluster, constraints or Constraints()
    ), cluster


@pytest.mark.slow
def test_the_testbed_is_grouped_as_the_paper_groups_it():
    found = plan(
        job_file.load(HETPIPE / "vgg19.toml"),
        cluster_file.load(HETPIPE / "testbed.toml"),
        Constraints(origins=["ED"], schedules=["hetpipe"]),
    )
    named = groupings.named(found.topology, fitting.Fitter(found.topology).speed)
    letters = {name: ["".join(s.host for s in team) for team in g] for name, g in named.items()}
    assert letters == {
        "NP": ["VVVV", "RRRR", "GGGG", "QQQQ"],
        "ED": ["RVGQ"] * 4,
        "HD": ["RRQQ", "RRQQ", "VVGG", "VVGG"],
    }
    assert {each.name for each in found.ranking} == {"ED", "ED-local"}
    assert found.job.sync.sharding == "local"


@pytest.mark.parametrize("mode", ["wsp", "ssp", "asp", "bsp", "diloco", "groups"])
def test_the_plan_keeps_every_device_busy_and_predicts_what_arithmetic_does(tmp_path, mode):
    """Only multiplying takes time here: links, memory and overheads are next to free."""
    kinds = [k | {"efficiency": 1, "memory_bandwidth": "1 TB/s", "overhead": "0 s"} for k in KINDS]
    found, _ = planned(tmp_path, {"kind": kinds}, sync={"mode": mode})

    # Two operations a weight, for the output and for each gradient. The samples need no gradient.
    operations = np.zeros(2 * len(DEEP["sizes"]) - 3)
    operations[::2] = [6 * a * b for a, b in itertools.pairwise(DEEP["sizes"])]
    operations[0] *= 2 / 3
    flops = {"fast": 40e6, "slow": 10e6}
    busiest = max(
        each.batch_size * sum(layers) / sum(flops[name] for name in np.atleast_1d(kind))
        for each in found.job.workers
        for kind, layers in zip(each.kinds, np.split(operations, each.cuts or []), strict=True)
    )
    predicted = found.job.plan.samples_per_second
    assert predicted == pytest.approx(64 / busiest, rel=0.05)
    assert 0.9 < predicted * sum(operations) / (2 * sum(flops.values())) <= 1
    assert found.job.sync.mode == mode
    assert sum(each.batch_size for each in found.job.workers) == 64
    memories, speeds = ([getattr(c, key) for c in found.frontier] for key in ("memory", "speed"))
    assert (memories, speeds) == (sorted(memories)[::-1], sorted(speeds)[::-1])


@pytest.mark.reports
def test_a_synchronous_plan_gives_the_numbers_of_its_job(tmp_path):
    keys = {"sync": {"mode": "bsp"}, "optimizer": {"name": "adam"}}
    given = simulated(tmp_path, **keys)
    words = [str(tmp_path / "job.toml"), "--cluster", str(write_cluster(tmp_path))]
    assert main(["plan", *words]) == 0
    assert (
        main(["train", str(tmp_path / "job-planned.toml"), "--simulate", f"--out={tmp_path}/p"])
        == 0
    )
    assert_close(Run(tmp_path / "p").weights, given.weights)
    predicted = Run(tmp_path / "p").summary["predicted_samples_per_second"]
    assert f"as planned</dt><dd>{predicted:,.0f}" in (tmp_path / "p/report.html").read_text()
    changed = job_file.load(tmp_path / "job-planned.toml", ["worker.batch_size=3"])
    assert changed.plan.samples_per_second is None


def test_a_device_behind_a_dreadful_link_is_left_out(tmp_path):
    near = {"name": "near", "devices": ["fast", "slow"], "inside": WIRE, "network": WIRE}
    far = near | {"name": "far", "devices": ["fast"], "network": WIRE | {"bandwidth": "1 kB/s"}}
    found, _ = planned(tmp_path, {"host": [far, near]}, Constraints(samples=256))
    assert set(found.job.hosts) == {"near"}
    assert sorted(kind for each in found.job.workers for kind in each.kinds) == ["fast", "slow"]


@pytest.mark.slow
@pytest.mark.parametrize(("schedule", "limit"), [("2bw", "1.2 GiB"), ("hetpipe", "4.5 GiB")])
def test_less_memory_is_met_by_micro_batches_or_recomputation(schedule, limit):
    job, cluster = (
        job_file.load(HETPIPE / "resnet152.toml"),
        cluster_file.load(HETPIPE / "testbed.toml"),
    )
    roomy, tight = (
        plan(job, cluster, Constraints(None, [schedule], ["ED"], m)).job
        for m in (None, Bytes.parse(limit))
    )
    needs = [
        max(prepare_simulation(each, cluster, timing_only=True).plan.memory)
        for each in (roomy, tight)
    ]
    assert needs[1] <= Bytes.parse(limit) < needs[0]
    assert tight.plan.samples_per_second < roomy.plan.samples_per_second
    assert tight.memory.recompute or tight.microbatches > roomy.microbatches
    assert not roomy.memory.recompute


def test_a_model_that_fits_nowhere_says_what_is_short_and_what_would_help(tmp_path, capsys):
    job = write_job(tmp_path, model=DEEP, optimizer={"name": "adam"})
    assert main(["plan", str(job), "--cluster", str(write_cluster(tmp_path)), "--memory=64K"]) == 2
    error = capsys.readouterr().err
    for words in ("KiB of memory is short", "which has 64 KiB", "plain SGD", "float32"):
        assert words in error
    assert not (tmp_path / "job-planned.toml").exists()


def test_the_table_gives_each_stage_the_layers_that_the_schedule_puts_there(tmp_path, capsys):
    """In a V, the first of two stages has the first and the last of four parts."""
    job = write_job(tmp_path, model=DEEP, data=ENDLESS, sync={"mode": "bsp"})
    cluster = write_cluster(tmp_path, host=[{"name": "a", "devices": ["fast"] * 2, "inside": WIRE}])
    flags = ["--cluster", str(cluster), "--schedule=zero-bubble-v", "--grouping=NP"]
    assert main(["plan", str(job), *flags]) == 0
    a, b, c = job_file.load(tmp_path / "job-planned.toml").worker[0].cuts
    stages = re.findall(r"^0 +\d .* (\d+-\d+, \d+-\d+) ", capsys.readouterr().out, re.M)
    assert stages == [f"0-{a - 1}, {c}-10", f"{a}-{b - 1}, {b}-{c - 1}"]


def test_a_plan_replaces_only_an_earlier_plan(tmp_path):
    job = write_job(tmp_path)
    before = job.read_text()
    assert [main(["plan", str(job)]) for _ in range(2)] == [0, 0]
    assert main(["plan", str(job), "--out", str(job)]) == 2
    assert job.read_text() == before


@given(st.lists(st.tuples(st.floats(0.1, 9), st.integers(1, 7)), min_size=1, max_size=3), st.data())
def test_batches_are_shared_as_brute_force_shares_them(workers, data):
    speeds, caps = zip(*workers, strict=True)
    samples = data.draw(st.integers(len(caps), sum(caps)))

    def longest(sizes):
        return max(size / speed for size, speed in zip(sizes, speeds, strict=True))

    ways = [s for s in itertools.product(*(range(1, c + 1) for c in caps)) if sum(s) == samples]
    assert tuple(ours := fitting.shares(samples, speeds, caps)) in ways
    assert longest(ours) == pytest.approx(min(map(longest, ways)))
