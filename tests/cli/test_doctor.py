"""`hetps doctor`."""

import re
from importlib import metadata

import pytest

from hetps._cli import doctor

from support import hetps

pytestmark = pytest.mark.launches


@pytest.mark.skipif(not doctor.has_extension(), reason="needs the C extension")
def test_doctor_says_when_the_ranks_of_a_host_share_no_memory():
    result = hetps("doctor", ranks=2, env={"HETPS_SHARED_MEMORY": "0"})
    assert "the ranks share no memory" in result.stdout


def test_a_wheel_of_another_mpi_than_the_launchers_is_noticed_before_it_crashes():
    if not any(metadata.distributions(name="mpich")):
        pytest.skip("needs the mpich wheel")
    result = hetps("doctor", env={"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"})
    assert re.search(r"FAILED +Open MPI's mpirun.*pip uninstall mpich", result.stdout)


def test_doctor_tries_real_ranks():
    result = hetps("doctor", env={"HETPS_EXTENSION": "0"})
    assert result.returncode == 0, result.stdout
    assert "no C extension" in result.stdout
    assert "all-reduce works" in result.stdout
