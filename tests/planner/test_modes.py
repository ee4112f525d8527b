"""`hetps plan --mode`."""

import pytest

from hetps._cli import main
from hetps._train import job_file

from support import KINDS, WIRE, worker, write_cluster, write_job


def chosen(folder, bandwidth, *words, **tables):
    network = WIRE | {"bandwidth": bandwidth}
    hosts = [{"name": "h", "count": 3, "devices": ["slow"], "inside": WIRE, "network": network}]
    cluster = write_cluster(folder, kind=KINDS, host=hosts)
    model = {"sizes": [5, 100, 100, 3], "init": None}
    job = write_job(folder, [worker(count=3)], model=model, train={"batch_size": 14}, **tables)
    assert main(["plan", str(job), f"--cluster={cluster}", "--grouping=NP", *words]) == 0
    return job_file.load(folder / "job-planned.toml")


@pytest.mark.parametrize(
    ("bandwidth", "modes", "best"), [("100 kB/s", "auto", "diloco"), ("5 MB/s", "bsp,wsp", "bsp")]
)
def test_a_faster_mode_must_make_up_for_the_samples_that_it_wastes(
    tmp_path, capsys, bandwidth, modes, best
):
    assert chosen(tmp_path, bandwidth, f"--mode={modes}").sync.mode == best
    rows = [line.split() for line in capsys.readouterr().out.split("\n\n")[0].splitlines()[2:]]
    assert max(rows, key=lambda row: float(row[2].replace(",", "")))[0] != "bsp"


def test_trials_tune_the_rate_and_see_through_a_mode_that_does_not_learn(tmp_path):
    tables = {"sync": {"wave": 4, "outer_lr": 1e-9}, "optimizer": {"lr": 0.002}}
    assert chosen(tmp_path, "700 kB/s", "--mode=bsp,diloco", **tables).sync.mode == "diloco"
    job = chosen(tmp_path, "700 kB/s", "--mode=bsp,diloco", "--trials=40", **tables)
    assert (job.sync.mode, job.optimizer.lr) == ("bsp", 0.004)
