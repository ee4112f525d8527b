"""The output of a real run, on a terminal or to nobody."""

import os
import pty
import re
import subprocess
import sys

import pytest

from hetps._launch.launcher import python_on_ranks

from support import Run, worker, write_job

pytestmark = pytest.mark.launches


@pytest.mark.parametrize("own_launcher", [False, True])
def test_a_terminal_gets_a_progress_bar(tmp_path, own_launcher):
    controller, terminal = pty.openpty()
    words = ["-m", "hetps", "train", str(write_job(tmp_path, [worker()]))]
    command, environment = python_on_ranks(2, words)
    command = command if own_launcher else [sys.executable, *words]
    environment["MPIEXEC_TIMEOUT"] = "150"
    subprocess.run(command, cwd=tmp_path, stdout=terminal, env=environment, timeout=180, check=True)
    shown = os.read(controller, 1 << 16).decode(errors="replace")
    os.close(controller)
    os.close(terminal)
    assert re.search(r"\x1b.*=.*loss \d.*samples/s.*left", shown)


@pytest.mark.parametrize("start", ["itself", "mpiexec"])
def test_a_run_goes_on_when_nobody_reads_its_output(tmp_path, start):
    job, run = write_job(tmp_path, [worker()], sync={"mode": "bsp"}), Run(tmp_path / "run")
    words = ["-m", "hetps", "train", str(job), f"--out={run.folder}"]
    command, environment = python_on_ranks(1, words)
    if start == "itself":
        command = [sys.executable, *words]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.wait(timeout=100) == 0
    assert (run.summary["stopped"], run.summary["minibatches"]) == ("completed", [12])
