"""The manual's commands run, its links lead somewhere, and it leaves no key out."""

import re
import shlex
import tempfile
from pathlib import Path

import pytest

from hetps._cli import main
from hetps._formats.job import __name__
from hetps._formats.toml import Table

from support import ROOT, python

README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
DOCS = sorted(ROOT.glob("docs/*.md"))
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)

# These install, need a cluster's own MPI, or take minutes.
SKIPPED = (
    "make ",
    "module load ",
    "python -m venv ",
    "mpirun ",
    "python benchmarks/hetpipe/run.py",
)


def blocks(page, language):
    return [code for kind, code in FENCED.findall(page.read_text()) if kind == language]


def prose(page):
    return FENCED.sub("", page.read_text())


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    split = (shlex.split(line, comments=True) for line in lines if not line.startswith(SKIPPED))
    return [words for words in split if words]


def shorten(job):
    text = re.sub(r"(?m)^epochs = \d+", "epochs = 2", job.read_text())
    job.write_text(re.sub(r"(?m)^batch_size = \d+", "batch_size = 360", text))


@pytest.mark.parametrize("page", [README, TUTORIAL], ids=lambda page: page.stem)
def test_the_commands_run_as_written(page, tmp_path, monkeypatch):
    monkeypatch.setenv("MPIEXEC_TIMEOUT", "150")
    monkeypatch.chdir(tmp_path)
    assert commands(page)
    for program, *words in commands(page):
        assert program == "hetps", f"{program} is neither run nor skipped"
        if words == ["init"]:  # Here a reader begins anew.
            monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
        assert main(words) == 0, shlex.join(words)
        if words == ["init"] and page == README:  # Its many runs would take minutes.
            shorten(Path("job.toml"))


def test_the_python_example_sums_over_two_ranks(tmp_path):
    (example,) = blocks(README, "python")
    result = python("-c", example + "assert (x == 2).all()", ranks=2, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, *DOCS], ids=lambda page: page.stem)
def test_every_link_resolves(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    relative = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
    assert [link for link in relative if not resolves(link)] == []


def test_every_job_key_is_documented():
    text = "\n".join(page.read_text() for page in DOCS)

    def documented(table, key):
        return re.search(rf"`({table}\.)?{key}(`| =)|^{key} =|\[{key}\]", text, re.M)

    tables = [each for each in Table.__subclasses__() if each.__module__ == __name__]
    keys = [(each.__name__.lower(), key) for each in tables for key in each.__struct_fields__]
    assert ("sync", "D") in keys
    assert [pair for pair in keys if not documented(*pair)] == []
