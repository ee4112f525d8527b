"""A plan's Slurm script and host file."""

import json
import os
import shlex
import subprocess
import sys
import tomllib

import pytest
from msgspec.structs import replace

from hetps._cli import main
from hetps._core.errors import InputError
from hetps._formats import cluster_file
from hetps._launch.hosts import host_file
from hetps._planner.replanning import own_cluster, without_hosts
from hetps._train import job_file

from support import KINDS, python, worker, write_cluster, write_job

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
        assert "--cpus-per-task=2\n" in text
        assert f"--mem={2 * hosts.count(host) + 1}G\n" in text
    script = out.with_suffix(".sbatch").read_text()
    train = shlex.split(next(line for line in script.splitlines() if " train " in line))
    assert train[4:8] == ["train", str(out), "--resume", "--restarts=3"]
    assert train[8].endswith(f"srun {' '.join(dict.fromkeys(hosts))} {{hosts}}")

    # The rest of the script is tried with a stand-in for hetps.
    (tmp_path / "script").write_text(script.replace(shlex.quote(sys.executable), "./hetps"))
    for name, text in (("scontrol", 'printf "%s\\n" "$@"'), ("hetps", "")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    command = ["bash", "script", "--out", "o"]

    def requeues(writes, first=""):
        """After a failed attempt in a folder that has the summary of an interrupted one."""
        (tmp_path / "o").mkdir(exist_ok=True)
        (tmp_path / "o/summary.json").write_text('{"stopped": "interrupted", "checkpoint": 8}')
        (tmp_path / "new").write_text(json.dumps(writes, indent=2))
        replace = "mv new o/summary.json" * bool(writes)
        (tmp_path / "hetps").write_text(f"#!/bin/sh\n{first}\n{replace}\nexit 1\n")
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


def test_the_scripts_launcher_puts_each_label_on_its_own_node(tmp_path):
    for name, text in (("srun", 'echo "$@"'), ("scontrol", 'echo "$3" | tr , "\\n"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "hosts").write_text("a\na\nc\ne\n")
    nodes = {f"SLURM_JOB_NODELIST_HET_GROUP_{n}": v for n, v in enumerate(["n1,n2,n3", "n4", "n5"])}
    env = nodes | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HETPS_MPI": "pmix"}
    words = ["a,b,c", "d", "e", tmp_path / "hosts", "-n", 4, "run", "-n"]
    parts = python("-m", "hetps._launch.srun", *words, env=env).stdout.strip().split(" : ")
    assert [
        each.replace(" --distribution=arbitrary", "").split(" --over")[0] for each in parts
    ] == [
        "--mpi=pmix --het-group=0 --nodelist=n1,n1,n3 --nodes=2 --ntasks=3",
        "--het-group=2 --nodelist=n5 --nodes=1 --ntasks=1",
    ]
    assert all(each.endswith(" run -n") for each in parts)


def test_a_hosts_name_cannot_add_to_a_host_file(tmp_path):
    job = job_file.load(write_job(tmp_path, [worker(hosts=["a slots=9\nb"])]))
    with pytest.raises(InputError, match="is no host's name"):
        host_file(job.hosts)


def test_a_new_plan_keeps_to_the_devices_that_the_job_had(tmp_path):
    cluster = cluster_file.load(write_cluster(tmp_path))
    cluster = replace(cluster, host=(*cluster.host, replace(cluster.host[0], name="spare")))
    workers = [worker(hosts=[host], batch_size=256) for host in "ab"]
    job = job_file.load(write_job(tmp_path, workers, model=DEEP, sync={"mode": "bsp"}))
    planned = without_hosts(job, own_cluster(job, cluster), ["a"])
    assert (planned.hosts, planned.workers[0].batch_size) == (["b"], 512)
