"""`hetps demo`."""

import argparse
import json

import pytest

from hetps._cli import demo, doctor

from support import Run, hetps


def test_the_demo_says_whether_the_c_extension_is_built(monkeypatch, capsys):
    args = argparse.Namespace(out="run", main=lambda words: 0)
    for built, words in ((True, "the C extension is built"), (False, "no C extension")):
        monkeypatch.setattr(doctor, "has_extension", [built].pop)
        assert demo.run(args) == 0
        assert words in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.launches
@pytest.mark.reports
def test_the_demo_learns_audits_and_benchmarks(tmp_path):
    result = hetps("demo", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "audit passed" in result.stdout
    assert "geometric mean" in result.stdout
    assert "\x1b" not in result.stdout
    run = Run(tmp_path / "runs/demo")
    assert run.summary["test_accuracy"] > 0.94
    assert json.loads((run.folder / "trace.json").read_text())["traceEvents"]
    assert (run.folder / "report.html").read_text().count("<svg") == 5
