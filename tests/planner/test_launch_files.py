"""A plan's Slurm script and host file."""

import json
import os
import subprocess
import tomllib

import pytest

from hetps._cli import main
from hetps._core.errors import InputError
from hetps._planner.launching import host_file
from hetps._train import job_file

from support import KINDS, worker, write_cluster, write_job

DEEP = {"sizes": [5, *[64] * 5, 3], "init": None}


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
