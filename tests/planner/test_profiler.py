"""`hetps profile`, on real ranks."""

import tomllib

import pytest

from hetps._cli import main
from hetps._formats import cluster_file

from support import Run, hetps, worker, write_job

pytestmark = pytest.mark.launches


@pytest.mark.slow
def test_profile_plan_and_train_follow_one_another(tmp_path):
    model = {"sizes": [5, 400, 400, 3], "init": None}
    job = write_job(tmp_path, [worker(2, slowdown=[1, 2])], model=model, train={"batch_size": 32})
    result = hetps("profile", job, "--batch-sizes=2,16", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    cluster = cluster_file.load(tmp_path / "cluster.toml")
    assert [host.devices for host in cluster.host] == [("cpu", "cpu-2x-slower")]
    for kind in cluster.kind:
        assert kind.profile.layer[1].kept_bytes == (2 * 400 * 8, 16 * 400 * 8)
    assert main(["plan", str(job), f"--cluster={tmp_path}/cluster.toml", "--grouping=NP"]) == 0
    result = hetps("train", "job-planned.toml", "--out", "run", cwd=tmp_path)
    assert "the plan predicted" in result.stdout, result.stderr
    assert Run(tmp_path / "run").failures() == {}
    result = hetps("train", "job-planned.toml", '--set=plan.hardware={cpu="Z80"}', cwd=tmp_path)
    assert (result.returncode, result.stderr.count("did not land as planned")) == (2, 1)


def test_a_profile_on_one_rank_marks_its_link_as_assumed(tmp_path):
    job, out = write_job(tmp_path, [worker()], sync={"mode": "bsp"}), tmp_path / "cluster.toml"
    result = hetps("profile", job, "--out", out, "--batch-sizes=2", ranks=1)
    assert "us (assumed)  not measured" in result.stdout, result.stderr
    assert tomllib.loads(out.read_text())["host"][0]["assumed"] == ["inside"]
