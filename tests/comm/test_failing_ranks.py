"""Programs in which a rank raises, leaves or never comes."""

import re

import pytest

from support import hetps, python

pytestmark = pytest.mark.launches


@pytest.mark.parametrize("failing", ["comm.rank == 2", "True"])
def test_an_uncaught_exception_ends_the_job_with_one_traceback(failing):
    script = (
        f"import hetps; comm = hetps.init(); comm.barrier(); 1 / (not {failing}); comm.barrier()"
    )
    result = python("-c", script, ranks=3)
    assert result.returncode == 1
    assert result.stderr.count("ZeroDivisionError") == 1
    assert re.search(r"rank \d on \S+ failed", result.stderr)


def test_a_launcher_of_another_mpi_is_noticed():
    foreign = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
    result = hetps("bench", "all_reduce", env=foreign)
    assert result.returncode == 2
    assert re.search(r"srun started 4 ranks, but mpi4py loaded \w+.*pip uninstall", result.stderr)


def test_a_rank_that_exits_early_is_named():
    script = "import hetps; comm = hetps.init(); comm.rank == 1 and exit(3); comm.barrier()"
    result = python("-c", script, ranks=3)
    assert result.returncode
    assert re.search(r"rank 1 on \S+, whose program has ended", result.stderr)


def test_a_held_pull_that_times_out_names_the_slow_worker_and_not_the_server():
    script = (
        "import time, numpy, hetps; hetps.init().barrier(); hetps.init(timeout=3)\n"
        "ps = hetps.ParameterServer({'w': numpy.zeros(2)}, D=0)\n"
        "if ps.worker is None: ps.serve()\n"
        "if ps.worker == 1: time.sleep(100)\n"
        "while True: ps.push(ps.pull())"
    )
    result = python("-c", script, ranks=3)
    assert re.search(
        r"in pull, the server on rank 2 waited 3 s for rank 1 on \S+\. ", result.stderr
    )
