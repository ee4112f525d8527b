"""Writes docs/reference/api.md from the docstrings of the public names.

Run it after changing a public docstring or signature: python tools/api_reference.py
"""

import ast
import inspect
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import hetps
import hetps.torch

PAGE = Path(__file__).parent.parent / "docs/reference/api.md"
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (hetps, hetps.torch)
    for name in sorted(module.__all__, key=str.lower)
}

_INTRODUCTION = """\
# Python API

Look here for the arguments, results and errors of everything that `hetps` and `hetps.torch` offer.
All other modules and names are private. For examples, see
[Call collectives](../how-to/call-collectives.md),
[Adapt a PyTorch script](../how-to/adapt-a-pytorch-script.md),
[Train your own model](../how-to/train-your-model.md#train-from-a-python-script) and
[Use the parameter server](../how-to/use-the-parameter-server.md).

`python tools/api_reference.py` generates this page from the docstrings, so edit those instead."""
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?: {4}.*\n?)+)", re.M)


def attributes(cls: type) -> dict[str, str]:
    """The strings that follow annotated attributes, which Python does not keep at run time."""
    if not inspect.get_annotations(cls):
        return {}
    (definition,) = ast.parse(inspect.getsource(cls)).body
    return {
        field.target.id: inspect.cleandoc(after.value.value)
        for field, after in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def members(cls: type, kind: Callable[[Any], bool]) -> dict[str, Any]:
    """The public ones of that kind, in the order of the source. A field's default is not one."""
    fields = inspect.get_annotations(cls)
    names = (name for name in vars(cls) if not name.startswith("_") and name not in fields)
    return {name: getattr(cls, name) for name in names if kind(getattr(cls, name))}


def parameters(function: Any) -> list[inspect.Parameter]:
    listed = inspect.signature(function).parameters.values()
    return [each.replace(annotation=each.empty) for each in listed if each.name != "self"]


def is_called(item: Any) -> bool:
    """Whether users call it. Only hetps makes handles and exceptions."""
    return not (inspect.isclass(item) and issubclass(item, hetps.Handle | Exception))


def markdown(docstring: str) -> str:
    """Turns the sections of a Google-style docstring into lists."""

    def section(match: re.Match[str]) -> str:
        body = inspect.cleandoc("\n" + match[2])
        body = re.sub(r"(?m)^(\w+): ", r"- `\1`: ", body).replace("\n    ", "\n  ")
        return f"**{match[1].replace('Args', 'Arguments')}**\n\n{body}\n"

    return _SECTION.sub(section, docstring).strip()


def entry(level: int, name: str, item: Any) -> Iterator[str]:
    """The paragraphs about one function or class."""
    yield f"{'#' * level} {name}"
    if is_called(item):
        # A function as a default would show its address, which differs from run to run.
        yield re.sub(r"<function .*?>", "...", f"`{name}{inspect.Signature(parameters(item))}`")
    elif issubclass(item, Exception):
        yield f"A subclass of `{item.__base__.__name__}`."
    yield markdown(inspect.getdoc(item))
    if not inspect.isclass(item):
        return
    properties = members(item, lambda each: isinstance(each, property))
    described = attributes(item) | {key: inspect.getdoc(each) for key, each in properties.items()}
    if described:
        yield "**Attributes**"
        yield "\n".join(f"- `{key}`: {' '.join(text.split())}" for key, text in described.items())
    for key, method in members(item, inspect.isroutine).items():
        yield from entry(level + 1, f"{item.__name__}.{key}", method)


def page() -> str:
    contents = [
        f"| [`{name}`](#{name.lower().replace('.', '')}) | {inspect.getdoc(item).splitlines()[0]} |"
        for name, item in PUBLIC.items()
    ]
    paragraphs = [_INTRODUCTION, "\n".join(["| name | purpose |", "| --- | --- |", *contents])]
    for name, item in PUBLIC.items():
        paragraphs += entry(2, name, item)
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
