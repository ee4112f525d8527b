"""Tuning files: how they are made and kept, and that `auto` follows them."""

import json

import pytest

from hetps._bench import tune
from hetps._comm import tuning
from hetps._core.errors import InputError

from support import FORMATS, hetps, python


def test_tuning_switches_halfway_and_only_for_a_clear_gain():
    times = {8: (1, 5), 32: (1.05, 1), 128: (3, 2), 512: (9, 2)}
    found = tune.bands({size: {"tree": a, "mpi": b} for size, (a, b) in times.items()})
    assert found == [tuning.Band(0, "tree"), tuning.Band(64, "mpi")]


@pytest.mark.launches
def test_auto_follows_the_saved_tuning(tmp_path):
    env = {"HETPS_TUNING": str(path := tmp_path / "new/tuning.json")}
    result = hetps("bench", "--tune", "all_reduce", "-b", "1K", "-e", "1K", env=env)
    assert result.returncode == 0, result.stderr
    assert " mpi " in result.stdout
    tuning = json.loads(path.read_text())
    (table,) = tuning["clusters"].values()
    table["all_reduce"] = [
        {"from_bytes": 0, "algorithm": "direct"},
        {"from_bytes": 800, "algorithm": "mpi"},
    ]
    path.write_text(json.dumps(tuning))
    script = """
import numpy as np, hetps
from hetps._comm.backends import mpi
comm, run, sizes = hetps.init(), mpi._call, []
mpi._call = lambda *args: sizes.append(args[1].nbytes) or run(*args)
for length in (99, 99, 100, 100):
    assert (comm.all_reduce(np.ones(length)) == 2).all()
assert sizes == [800, 800], sizes
"""
    result = python("-c", script, ranks=2, env=env)
    assert result.returncode == 0, result.stderr


def test_a_stored_tuning_opens_and_survives_the_tuning_of_another_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("HETPS_TUNING", str(path := tmp_path / "tuning.json"))
    path.write_bytes((FORMATS / "tuning-1.json").read_bytes())
    tuning.save("another", {"reduce": [tuning.Band(0, "tree")]})
    table = tuning.table_of(tuning.load(), "MPICH 5.0.2; hosts x ranks: 4 x 1; MPI messages")
    assert [band.algorithm for band in table["all_reduce"]] == ["direct", "doubling", "ring"]
    path.write_text(path.read_text().replace("tree", "bush"))
    with pytest.raises(InputError, match=r"'bush'.*Remove it"):
        tuning.table_of(tuning.load(), "another")
