"""The manual's commands run, its links lead somewhere, and it leaves out no key or public name."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest

from hetps import _cli
from hetps._formats import job
from hetps._formats.toml import Table

from support import ROOT, python

README, INDEX = ROOT / "README.md", ROOT / "docs/README.md"
TUTORIAL = ROOT / "docs/tutorial/first-job.md"
DOCS = sorted(ROOT.glob("docs/*/*.md"))
PAGES = [README, INDEX, *DOCS]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
REFERENCE = runpy.run_path(str(ROOT / "tools/api_reference.py"))

# These install hetps, or take minutes.
SKIPPED = ("make ", "hetps study ")


def blocks(page, language):
    return [code for kind, code in FENCED.findall(page.read_text()) if kind == language]


def prose(page):
    return FENCED.sub("", page.read_text())


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    split = (shlex.split(line, comments=True) for line in lines if not line.startswith(SKIPPED))
    return [words for words in split if words]


def shorten(path):
    text = re.sub(r"(?m)^epochs = \d+", "epochs = 2", path.read_text())
    path.write_text(re.sub(r"(?m)^batch_size = \d+", "batch_size = 360", text))


@pytest.mark.launches
@pytest.mark.parametrize("page", [README, TUTORIAL], ids=lambda page: page.stem)
def test_the_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("MPIEXEC_TIMEOUT", "150")
    monkeypatch.chdir(tmp_path)
    for text in blocks(page, "toml"):
        Path("job.toml").write_text(text)
    assert commands(page)
    for program, *words in commands(page):
        assert program == "hetps", f"{program} is neither run nor skipped"
        assert _cli.main(words) == 0, shlex.join(words)
        if words == ["init"]:
            shorten(Path("job.toml"))


def test_every_other_command_has_valid_arguments(monkeypatch):
    for command in _cli._COMMANDS.values():
        monkeypatch.setattr(command, "run", lambda args: 0)
    lines = [shlex.join(words) for page in DOCS for words in commands(page)]
    found = [re.match(r"(?:(?:mpirun|srun) .*?)?(?<!\S)hetps (.+)", line) for line in lines]
    arguments = [shlex.split(each[1]) for each in found if each]
    assert ["bench", "latency"] in arguments
    assert [words for words in arguments if _cli.main(words)] == []


@pytest.mark.launches
def test_the_python_example_sums_over_two_ranks(tmp_path):
    (example,) = blocks(README, "python")
    result = python("-c", example + "assert (x == 2).all()", ranks=2, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def links(page):
    """Each relative link's file, and its anchor."""
    found = re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    return [(page.parent / name if name else page, anchor) for name, anchor in found]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    def resolves(target, anchor):
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not resolves(*link)] == []


def test_the_index_lists_every_page():
    assert {target for target, _ in links(INDEX)} == {*ROOT.glob("docs/**/*.md")} - {INDEX}


def test_every_job_key_is_documented():
    text = "\n".join(page.read_text() for page in DOCS)

    def documented(table, key):
        return re.search(rf"`({table}\.)?{key}(`| =)|^{key} =|\[{key}\]", text, re.M)

    tables = [each for each in Table.__subclasses__() if each.__module__ == job.__name__]
    names = {each: each.__name__.removesuffix("Config").lower() for each in tables}
    keys = [(name, key) for each, name in names.items() for key in each.__struct_fields__]
    assert ("sync", "D") in keys
    assert [pair for pair in keys if not documented(*pair)] == []


def test_the_api_reference_is_current():
    assert REFERENCE["PAGE"].read_text() == REFERENCE["page"](), "run tools/api_reference.py"


def undocumented(item):
    """The arguments and results of a function or class that its docstring leaves out."""
    text = inspect.getdoc(item)
    described = {*re.findall(r"(?m)^ {4}(\w+): ", text)}
    if inspect.isclass(item):
        described |= REFERENCE["attributes"](item).keys()
        for method in REFERENCE["members"](item, inspect.isroutine).values():
            yield from undocumented(method)
    elif inspect.signature(item).return_annotation is not None and "\nReturns:\n" not in text:
        yield item.__qualname__, "its result"
    if REFERENCE["is_called"](item):
        names = (each.name for each in REFERENCE["parameters"](item))
        yield from ((item.__qualname__, name) for name in names if name not in described)


@pytest.mark.parametrize("name", REFERENCE["PUBLIC"])
def test_every_argument_and_result_is_documented(name):
    assert [*undocumented(REFERENCE["PUBLIC"][name])] == []
