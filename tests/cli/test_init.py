"""`hetps init`."""

import pytest

from hetps._cli import main
from hetps._cli.init import TEMPLATES
from hetps._formats import cluster_file
from hetps._train import job_file


def test_init_writes_a_cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["init", "cluster"]) == 0
    names = [host.name for host in cluster_file.load(tmp_path / "cluster.toml").host]
    assert names == ["big", "small-1", "small-2"]
    assert (tmp_path / "cluster.toml").read_bytes() == TEMPLATES["cluster"].read_bytes()


@pytest.mark.parametrize("template", sorted(TEMPLATES.keys() - {"cluster"}))
def test_init_writes_a_job_and_overwrites_nothing(tmp_path, monkeypatch, template):
    monkeypatch.chdir(tmp_path)
    assert main(["init", template]) == 0
    assert job_file.load(tmp_path / "job.toml").ranks == 5
    (tmp_path / "job.toml").write_text("mine")
    assert main(["init", template]) == 2
    assert (tmp_path / "job.toml").read_text() == "mine"
