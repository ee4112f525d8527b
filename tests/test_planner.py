"""Plans, their launch files, and ranks finding their roles."""

import itertools
import json
import os
import subprocess
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetps._cli import main
from hetps._core.errors import InputError
from hetps._core.units import Bytes
from hetps._formats import cluster_file
from hetps._launch.assignment import RankInfo, assign_roles
from hetps._planner import fitting, groupings
from hetps._planner.launching import host_file
from hetps._planner.plan import Constraints, plan
from hetps._train import job_file
from hetps._train.simulate import prepare_simulation, simulate

from support import (
    KINDS,
    ROOT,
    WIRE,
    Run,
    assert_close,
    simulated,
    worker,
    write_cluster,
    write_job,
)

HETPIPE = ROOT / "benchmarks/hetpipe"
DEEP = {"sizes": [5, *[64] * 5, 3], "init": None}
ENDLESS = {"train": None, "test": None, "name": "synthetic", "shape": [5], "classes": 3}


def planned(folder, cluster=None, constraints=None, **tables):
    keys = {"model": DEEP, "data": ENDLESS, "train": {"steps": 60, "batch_size": 32}} | tables
    cluster = cluster_file.load(write_cluster(folder, **cluster or {}))
    return plan(
        job_file.load(write_job(folder, **keys)), cluster, constraints or Constraints()
    ), cluster


def speed(job, cluster, out):
    return simulate(prepare_simulation(job, cluster, timing_only=True), out)["samples_per_second"]


def test_the_testbed_is_grouped_as_the_paper_groups_it():
    found = plan(
        job_file.load(HETPIPE / "vgg19.toml"),
        cluster_file.load(HETPIPE / "testbed.toml"),
        Constraints(origins=["ED"], schedules=["hetpipe"]),
    )
    named = groupings.named(found.topology, fitting.Fitter(found.topology, 1).speed)
    letters = {name: ["".join(s.host for s in team) for team in g] for name, g in named.items()}
    assert letters == {
        "NP": ["VVVV", "RRRR", "GGGG", "QQQQ"],
        "ED": ["RVGQ"] * 4,
        "HD": ["RRQQ", "RRQQ", "VVGG", "VVGG"],
    }
    assert {each.name for each in found.ranking} == {"ED", "ED-local"}
    assert found.job.sync.sharding == "local"


@pytest.mark.parametrize("mode", ["wsp", "ssp", "asp", "bsp", "groups"])
def test_the_plan_runs_as_predicted_and_beats_the_job_it_came_from(tmp_path, mode):
    found, cluster = planned(tmp_path, sync={"mode": mode})
    ours = speed(found.job, cluster, tmp_path / "ours")
    assert ours == pytest.approx(found.job.plan.samples_per_second, rel=0.1)
    assert ours > 1.5 * speed(job_file.load(tmp_path / "job.toml"), cluster, tmp_path / "given")
    assert found.job.sync.mode == mode
    assert sum(each.batch_size for each in found.job.workers) == 64
    memories, speeds = ([getattr(c, key) for c in found.frontier] for key in ("memory", "speed"))
    assert (memories, speeds) == (sorted(memories)[::-1], sorted(speeds)[::-1])


def test_the_report_shows_a_prediction_that_was_far_off_beside_the_speed(tmp_path):
    job = write_job(tmp_path, plan={"samples_per_second": 123_456_789})
    assert main(["train", str(job), "--simulate", f"--out={tmp_path}/run"]) == 0
    page, summary = (tmp_path / "run/report.html").read_text(), Run(tmp_path / "run").summary
    assert "samples/s, as planned</dt><dd>123,456,789<" in page
    assert f"samples/s, simulated</dt><dd>{summary['samples_per_second']:,.0f}<" in page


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


def test_the_slurm_script_asks_for_each_sort_of_host_and_keeps_a_path_as_text(tmp_path, capsys):
    kinds = [kind | {"device": "cuda", "gres": f"gpu:{kind['name']}"} for kind in KINDS]
    out = tmp_path / "a $(touch x); 'b.toml"
    job = write_job(tmp_path, model=DEEP, train={"batch_size": 512})
    words = ["plan", job, "--out", out, "--grouping=ED", "--emit-sbatch", "--emit-hostfile"]
    assert main([*map(str, words), f"--cluster={write_cluster(tmp_path, kind=kinds)}"]) == 0
    hosts = out.with_suffix(".hosts").read_text().splitlines()[1:]
    assert (sorted(hosts), hosts[0]) == (sorted(every := job_file.load(out).hosts), every[0])
    components = out.with_suffix(".sbatch").read_text().split("#SBATCH hetjob")
    for text, host in zip(components, dict.fromkeys(hosts), strict=True):
        assert f"--ntasks-per-node={hosts.count(host)}\n" in text
        assert f"--gres=gpu:{'fast' if host == 'a' else 'slow'}:2\n" in text
    for name, status in (("srun", 1), ("scontrol", 0)):
        (tmp_path / name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@"; exit {status}\n')
        (tmp_path / name).chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "HETPS_MPI": "pmix",
        "SLURM_JOB_ID": "7",
    }
    command = ["bash", out.with_suffix(".sbatch"), "--out", "o"]
    ran = subprocess.run(command, env=environment, cwd=tmp_path, text=True, capture_output=True)
    passed = ran.stdout.splitlines()
    assert passed[:2] == ["--mpi=pmix", "--het-group=0-1"]
    assert passed[6:] == ["train", str(out), "--resume", *["--out", "o"] * 2]

    def requeues(writes, first=""):
        """After a failed attempt in a folder that has the summary of an interrupted one."""
        (tmp_path / "o").mkdir(exist_ok=True)
        (tmp_path / "o/summary.json").write_text('{"stopped": "interrupted", "checkpoint": 8}')
        (tmp_path / "new").write_text(json.dumps(writes, indent=2))
        replace = "mv new o/summary.json" * bool(writes)
        (tmp_path / "srun").write_text(f"#!/bin/sh\n{first}\n{replace}\nexit 1\n")
        ran = subprocess.run(command, env=environment, cwd=tmp_path, text=True, capture_output=True)
        assert (ran.returncode, ran.stderr) == (1, "")
        return ran.stdout == "requeue\n7\n"

    saved = {"stopped": "interrupted", "checkpoint": 12, "resumed_from": 8}
    assert not requeues(None)
    assert requeues(saved)
    assert requeues({"stopped": "interrupted", "checkpoint": 4})
    assert not requeues(saved | {"stopped": "completed"})
    assert not requeues(saved | {"checkpoint": 8})
    assert not requeues({"stopped": "interrupted"})
    assert not requeues(saved, first="kill -TERM $PPID")

    assert main([*map(str, words), f"--cluster={write_cluster(tmp_path)}"]) == 2
    assert "Slurm could not tell" in capsys.readouterr().err
    assert tomllib.loads(out.read_text())["format"] == 1


def test_a_hosts_name_cannot_add_to_a_host_file(tmp_path):
    job = job_file.load(write_job(tmp_path, [worker(hosts=["a slots=9\nb"])]))
    with pytest.raises(InputError, match="is no host's name"):
        host_file(job)


@pytest.fixture
def mixed(tmp_path):
    """Two workers that each cross from an A100 to an A10, and a server beside the A10s."""
    table = {"devices": ["cuda"] * 2, "hosts": ["a", "b"], "kinds": ["big", "small"], "count": 2}
    hardware = {"big": "A100", "small": "a10"}
    return job_file.load(
        write_job(tmp_path, [table], sync={"hosts": ["b"]}, plan={"hardware": hardware})
    )


def on(host, *gpus):
    return RankInfo(host, "Xeon", [(f"{host}{n}", f"NVIDIA {name}") for n, name in enumerate(gpus)])


def test_ranks_take_the_roles_of_the_hosts_and_gpus_that_they_land_on(mixed):
    first, second = on("n7", "A100", "A100"), on("n3", "A100", "A10", "A10")
    roles, note = assign_roles(mixed, [first, first, second, second, second])
    assert [(role.number, role.device) for role in roles] == [
        *((0, "cuda:0"), (2, "cuda:1")),
        *((1, "cuda:1"), (3, "cuda:2"), (4, "cpu")),
    ]
    assert note is None
    roles, note = assign_roles(mixed, [on("box", "A10", "A100", "A10", "A100")] * 5)
    assert [role.device for role in roles] == ["cuda:1", "cuda:0", "cuda:3", "cuda:2", "cpu"]
    assert "all its ranks are on this one" in note


@pytest.mark.parametrize(
    ("landings", "message"),
    [
        (
            [on("x", "A100", "A100")] * 2 + [on("y", "A100", "A100")] * 3,
            "b .* needs 3 ranks, with 2 x a10",
        ),
        ([on("x", "A100")] * 2 + [on("y", "A10", "A10")] * 3, "x has 2 ranks .* 1 x NVIDIA A100"),
        ([on("x", "A100", "A100")] * 3 + [on("y", "A10", "A10")] * 2, "a .* needs 2 ranks"),
        ([on("y", "A10", "A10")] * 3 + [on("x", "A100", "A100")] * 2, "rank 0 among them"),
    ],
)
def test_ranks_that_land_elsewhere_are_refused(mixed, landings, message):
    with pytest.raises(InputError, match=message):
        assign_roles(mixed, landings)


def test_a_host_that_would_suit_anything_is_kept_for_the_stage_that_needs_it(tmp_path):
    tables = [{"devices": ["cpu", "cpu", "cuda"], "hosts": [*"abc"], "kinds": ["k", "k", "big"]}]
    job = write_job(tmp_path, tables, sync={"mode": "bsp"}, plan={"hardware": {"big": "A100"}})
    roles, _ = assign_roles(job_file.load(job), [on("x"), on("y", "A100"), on("z")])
    assert [role.number for role in roles] == [0, 2, 1]
