"""`hetps study`, on a cluster and a protocol that take seconds."""

import csv
import math
import shlex
from types import SimpleNamespace

import msgspec
import pytest

from hetps._cli import main
from hetps._costmodel.device import DeviceCostModel
from hetps._formats import cluster_file
from hetps._launch.launcher import find_mpiexec
from hetps._model.costs import OpCost
from hetps._study.hetpipe import testbed
from hetps._study.hetpipe.claims import claims
from hetps._study.hetpipe.layouts import Layouts
from hetps._study.results import Result, Table
from hetps._study.runner import Run, Runner
from hetps._study.tuning import tune
from hetps._train import job_file

import support
from support import KINDS, WIRE, worker, write_cluster, write_job


def result(*curve):
    return Result(1, "", 0, 0, [(seconds, 0, accuracy) for seconds, accuracy in curve])


def test_a_miss_is_infinitely_late():
    assert result((2, 0.5), (4, 0.9), (6, 0.7)).reached(0.8)[0] == pytest.approx(3.5)
    assert result((2, 0.5), (4, 0.79)).reached(0.8)[0] == math.inf


@pytest.mark.parametrize("best", [0.05 / 16, 0.05, 0.05 * 8])
def test_a_grid_widens_until_its_best_is_inside(tmp_path, best):
    def simulate(run):
        distance = abs(math.log2(run.job.optimizer.lr / best))
        return result((10 + distance, 0.95 - distance / 20))  # The farther ones miss.

    job = job_file.load(write_job(tmp_path, train={"target_accuracy": 0.9}))
    tuned = tune(SimpleNamespace(simulate=simulate), Run("a", job, None))
    assert tuned.tried[0] < tuned.rate == best < tuned.tried[-1]


def test_a_claim_can_fail():
    def verdicts(local):
        speeds = {"all-reduce": 10.0, "NP": 5.0, "ED": 20.0, "ED-local": local}
        rows = [("M", method, 1, speed) for method, speed in speeds.items()]
        table = Table("allocation", "", ["model", "method", "micro-batches", "images/s"], rows)
        return [row[-1] for row in claims([table], "").rows]

    assert verdicts(30.0) == ["no", "yes", "yes", "yes", "yes"]
    assert verdicts(4.0) == ["no"] * 5


def test_a_calibrated_gpu_trains_at_its_published_speed():
    paper = cluster_file.load(testbed.FOLDER / "testbed.toml")
    profile = Layouts(job_file.load(testbed.FOLDER / "vgg19.toml"), paper).topology.profile
    kinds = testbed.calibrated(paper, profile, {"titan-v": 140}, 12).kind
    (kind,) = (each for each in kinds if each.name == "titan-v")
    work = OpCost(("forward", "backward"), range(len(profile)), 12)
    assert 12 / DeviceCostModel(kind, profile).seconds(work) == pytest.approx(140, rel=0.01)


@pytest.mark.reports
def test_a_study_repeats_resumes_and_leaves_jobs_that_run(tmp_path, monkeypatch, capsys):
    kinds = [each | {"flops": f"{n} TFLOP/s"} for each, n in zip(KINDS, (4, 1), strict=True)]
    cluster, out = write_cluster(tmp_path, kind=kinds), tmp_path / "study"
    words = ["study", "hetpipe", "--quick", "--only=growth", f"--cluster={cluster}", f"--out={out}"]
    assert main(words) == 0
    first, results = (out / "growth.csv").read_text(), sorted(out.glob("results/*"))
    assert {row["devices"] for row in csv.DictReader(first.splitlines())} == {"2", "4"}
    assert "<svg" in (out / "report.html").read_text()

    results[0].unlink()
    results[1].write_text('{"format":')
    capsys.readouterr()
    assert main(words) == 0
    assert capsys.readouterr().err.count("samples/s") == 2
    assert (out / "growth.csv").read_text() == first

    monkeypatch.chdir(out)
    command = (out / "jobs/VGG-19-ED-local-Nm2.toml").read_text().splitlines()[0]
    assert main(shlex.split(command)[2:]) == 0


@pytest.mark.launches
def test_a_real_run_is_set_beside_its_prediction(tmp_path):
    train = {"emulation": "modelled", "steps": 6}
    job = write_job(tmp_path, [worker(slowdown=200)], train=train, sync={"mode": "bsp"})
    typical = {"name": "cpu", "device": "cpu", "flops": "100 GFLOP/s"}
    host = {"name": "here", "devices": ["cpu"], "inside": WIRE}
    cluster = cluster_file.load(write_cluster(tmp_path, kind=[typical], host=[host]))
    with Runner(tmp_path / "study", find_mpiexec()) as runner:
        (real,) = runner.report({0: Run("one", job_file.load(job), cluster)}).values()
        ((name, _, _, shown, _),) = runner.predictions().rows
    assert (name, shown, runner.timing) == ("one", real.speed, "emulated")
    assert real.curve[-1][2] == support.Run(tmp_path / "study/runs/one").summary["test_accuracy"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["hetpipe", "--only=growht"], "Did you mean 'growth'"),
        (["hetpipe", "--launcher=true"], "needs --cluster"),
        (["hetpipe", "--launcher=no-such-program -x"], "no program 'no-such-program'"),
        (["staleness", "--images=."], "for the study hetpipe"),
        (["hetpipe", "--out=."], "holds other files"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.txt").touch()
    assert main(["study", *words]) == 2
    assert message in capsys.readouterr().err


def test_a_stored_result_opens():
    stored = msgspec.json.decode(
        (support.FORMATS / "study-result-1.json").read_bytes(), type=Result
    )
    assert 0 < stored.reached(0.9)[0] <= stored.curve[-1][0]
