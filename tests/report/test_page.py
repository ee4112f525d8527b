"""The report of a run."""

import pytest

from hetps._cli import main
from hetps._formats import trace
from hetps._report import series
from hetps._report.page import render
from hetps._train import job_file

from support import Run, simulated, worker, write_job

pytestmark = pytest.mark.reports


def test_work_within_a_wait_is_counted_once(tmp_path):
    spans = [("forward", 0, 1), ("update", 2, 3), ("wait for weights", 1, 5)]
    events = b"".join(trace.span(0, *span) for span in spans)
    (tmp_path / "trace.json").write_bytes(trace.opening(["stage"]) + events + trace.CLOSING)
    (spent,) = series.timeline(tmp_path, range(1)).seconds
    assert spent == {"forward": 1, "update": 1, "wait for weights": 3}


def test_the_report_shows_a_prediction_that_was_far_off_beside_the_speed(tmp_path):
    job = write_job(tmp_path, plan={"samples_per_second": 123_456_789})
    assert main(["train", str(job), "--simulate", f"--out={tmp_path}/run"]) == 0
    page, summary = (tmp_path / "run/report.html").read_text(), Run(tmp_path / "run").summary
    assert "samples/s, as planned</dt><dd>123,456,789<" in page
    assert f"samples/s, simulated</dt><dd>{summary['samples_per_second']:,.0f}<" in page


@pytest.mark.parametrize(
    "keys", [{}, {"data": {"test": None}, "train": {"steps": 1}, "sync": {"mode": "asp"}}]
)
def test_the_report_stands_alone_and_keeps_names_as_text(tmp_path, keys):
    home = tmp_path / "<script>alert(1)"
    home.mkdir()
    run = simulated(home, **keys)
    named = run.folder.rename(home / "<b>run")
    page = render(named, job_file.load(named / "job.toml"), Run(named).summary)
    assert page.count("<svg") == 4
    assert "<script" not in page
    assert "<b>" not in page
    assert " src=" not in page


@pytest.mark.parametrize(
    ("workers", "tables", "flag", "figures"),
    [
        (None, {"sync": {"mode": "groups"}}, "--simulate", 4),
        (None, {"pipeline": {"schedule": "zero-bubble"}}, "--simulate", 4),
        ([{"devices": [["cpu"] * 2]}, worker()], {}, "--simulate", 4),
        (None, {}, "--timing-only", 3),
    ],
    ids=["groups", "bsp", "split", "timing-only"],
)
def test_every_kind_of_run_gets_its_report(tmp_path, workers, tables, flag, figures):
    job = write_job(tmp_path, workers, **tables)
    assert main(["train", str(job), flag, f"--out={tmp_path}/run"]) == 0
    assert (tmp_path / "run/report.html").read_text().count("<svg") == figures
