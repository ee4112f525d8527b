"""Getting ready for GPUs: matching wheels, a machine without a network, and `make gpu-check`."""

import configparser
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest
from packaging.requirements import Requirement

from hetps._cli import doctor
from hetps._core.devices import wheels

import gpus
from support import ROOT

CHECK = runpy.run_path(str(ROOT / "benchmarks/gpu_check.py"))
OFFLINE = runpy.run_path(str(ROOT / "tools/gpu_wheels.py"))
TORCH_13 = 'torch; nvidia-nccl-cu13==2.28.9; platform_system == "Linux"'


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes it seem that these are the only wheels. Each is a name, or `name; requirement`."""

    def make(*packages):
        for name, _, requirement in (package.partition("; ") for package in packages):
            (folder := tmp_path / f"{name.replace('-', '_')}-1.dist-info").mkdir()
            needs = f"Requires-Dist: {requirement}\n" if requirement else ""
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1\n{needs}")
        find = metadata.distributions
        monkeypatch.setattr(
            metadata, "distributions", lambda name: find(name=name, path=[str(tmp_path)])
        )

    return make


@pytest.mark.parametrize(
    ("packages", "cure"),
    [
        (["torch"], None),
        (["torch", "cupy-cuda12x", "nvidia-nccl-cu12"], None),
        ([TORCH_13, "cupy-cuda13x", "nvidia-nccl-cu13"], None),
        (
            [TORCH_13, "cupy-cuda12x", "nvidia-nccl-cu12", "nvidia-nccl-cu13"],
            "`pip uninstall cupy-cuda12x nvidia-nccl-cu12 nvidia-nccl-cu13`, then install "
            "hetps[cuda13,torch]",
        ),
        ([TORCH_13, "cupy-cuda12x", "nvidia-nccl-cu13"], "install hetps[cuda13,torch]"),
        (["cupy-cuda13x", "nvidia-nccl-cu12"], "hetps[cuda13] and nvidia-nccl-cu13"),
        (["cupy-cuda12x", "cupy-cuda13x"], "`pip uninstall cupy-cuda12x cupy-cuda13x`"),
    ],
)
def test_doctor_leads_to_wheels_for_one_version_of_cuda(install, packages, cure):
    install(*packages)
    failures = [text for verdict, text in doctor._installation() if verdict == "FAILED"]
    assert [cure in text for text in failures] == ([True] if cure else [])


def test_no_advice_would_overwrite_pytorchs_nccl(install):
    install(TORCH_13, "nvidia-nccl-cu13", "cupy-cuda12x")
    assert "cuda12" not in wheels.advice()
    assert "nvidia-nccl-cu12" not in wheels.nccl_advice(12)


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_a_cuda_extra_brings_no_second_nccl_and_a_numpy_with_which_cupy_has_bfloat16(extra):
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    needs = map(Requirement, setup["options.extras_require"][extra].split())
    versions = {each.name: each.specifier for each in needs}
    assert not [name for name in versions if "nccl" in name]
    assert list(versions["numpy"].filter(["2.0.2", "2.1.1", "2.1.2"])) == ["2.1.2"]


def test_the_containers_run_line_gives_nccl_its_shared_memory():
    lines = (ROOT / "docker/cuda.Dockerfile").read_text().splitlines()
    (line,) = (line for line in lines if "docker run" in line)
    assert {"--shm-size=1g", "memlock=-1"} <= set(line.split())


def test_the_slurm_advice_leaves_the_other_ranks_gpus_visible():
    advice = " ".join((ROOT / "docs/how-to/use-gpus.md").read_text().split())
    assert re.search(r"--gpus-per-\w+", advice)[0] == "--gpus-per-node"
    assert advice.count("--gpus-per-task") == advice.count("`--gpus-per-task=1` hides")


@gpus.needs_standin
def test_the_stand_in_hides_nothing_that_was_on_pythonpath(tmp_path, monkeypatch):
    (tmp_path / "from_the_site.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    script = "import from_the_site, importlib.util as u; print(u.find_spec('cupy').origin)"
    variables = os.environ | runpy.run_path(gpus.__file__)["ENVIRONMENT"]
    found = subprocess.check_output([sys.executable, "-c", script], env=variables)
    assert found.decode().startswith(str(gpus.STANDIN))


def test_the_offline_environment_sees_the_machines_packages_and_cuda(tmp_path, monkeypatch):
    site = OFFLINE["site"]
    (machine := tmp_path / "machine").mkdir()
    (machine / "nvidia").mkdir()
    (machine / "nvidia/libnccl.so.2").touch()
    monkeypatch.setattr(site, "getsitepackages", [[str(machine), *site.getsitepackages()]].pop)
    script = (
        "import numpy, os, site; "
        "print(numpy.__file__, *os.listdir(site.getsitepackages()[0] + '/nvidia'))"
    )
    said = subprocess.check_output([OFFLINE["overlay"](tmp_path / "env"), "-c", script], text=True)
    assert said == f"{np.__file__} libnccl.so.2\n"
    with pytest.raises(SystemExit, match="not a virtual environment"):
        OFFLINE["overlay"](machine)
    assert (machine / "nvidia/libnccl.so.2").exists()


def test_the_check_reports_a_skipped_test_as_skipped(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tests := tmp_path / "test_some.py").write_text(
        "import pytest\ndef test_runs(): pass\ndef test_cannot(): pytest.skip('no NVLink')"
    )
    check = CHECK["Check"](tmp_path / "out", ["a GPU"])
    check.step("one", *shlex.split(CHECK["PYTEST"]), f"{tests}::test_cannot")
    check.step("both", *shlex.split(CHECK["PYTEST"]), tests)
    check.step("bench", "-c", "print('# Left out: nccl, since it is old')")
    check.step("fine", "-c", "")
    assert not check.failed()
    check.step("broken", "-c", "raise OSError('on fire')")
    check.deadline = 0
    check.step("late", "-c", "")
    steps = json.loads((tmp_path / "out/results.json").read_text())["steps"]
    assert {name: step["verdict"] for name, step in steps.items()} == {
        "one": "skipped",
        "both": "partly skipped",
        "bench": "partly skipped",
        "fine": "passed",
        "broken": "FAILED",
        "late": "NOT RUN",
    }
    assert steps["both"]["tests"] == {"passed": 1, "skipped": 1}
    assert check.failed()
    assert capsys.readouterr().out.count("no NVLink") == 2
    assert "on fire" in (tmp_path / "out/output.log").read_text()
