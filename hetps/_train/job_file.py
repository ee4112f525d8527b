"""Reads a job file, and applies the command line's `--set` arguments to it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from hetps._core.errors import InputError
from hetps._core.text import spelling
from hetps._formats import toml
from hetps._formats.job import FORMAT, Job
from hetps._train.defaults import complete

FILE_NAME = "job.toml"

# Setting a key from the command line removes the keys that it stands in for.
_ALTERNATIVES = {
    "train.epochs": ["steps"],
    "train.steps": ["epochs"],
    "checkpoint.every_steps": ["every_minutes"],
    "checkpoint.every_minutes": ["every_steps"],
    "model.name": ["torch", "pretrained"],
    "model.pretrained": ["torch", "name", "sizes"],
    "worker.devices": ["shares", "splits"],
    "model.depth": ["sizes"],
    "model.torch": [
        "name",
        "sizes",
        "depth",
        "width",
        "classes",
        "batch_norm",
        "dropout",
        "pretrained",
    ],
    "data.text": ["name", "path", "train", "dataset", "shape", "samples", "classes"],
    "data.name": ["text", "train", "test", "dataset", "shape", "samples", "classes"],
    "data.train": ["text", "name", "path", "dataset", "shape", "samples", "classes"],
    "data.dataset": ["text", "name", "path", "train", "test", "shape", "samples", "classes"],
}
# A plan's predicted speed does not hold once one of these has changed.
_PLANNED = ("model", "sync", "pipeline", "memory", "worker")


def load(path: Path, settings: Iterable[str] = ()) -> Job:
    """The job in a file, with `KEY=VALUE` settings applied and its defaults filled in."""
    tables = toml.read(path, "`hetps init` writes a job file.")
    try:
        for setting in settings:
            _apply(setting, tables)
        return parse(tables, path.absolute().parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def loads(text: str) -> Job:
    """A job that hetps has written, whose paths are absolute."""
    try:
        return parse(toml.loads(text), Path.cwd())
    except ValueError as error:
        raise InputError(f"a stored job is not valid TOML: {error}") from None


def parse(tables: dict[str, Any], folder: Path) -> Job:
    """Validates parsed TOML as a job, and fills in its defaults. Paths start at `folder`."""
    if {"model", "data", "worker", "format"}.isdisjoint(map(str.lower, tables)):
        raise InputError("a job needs [model], [data] and one [[worker]]; `hetps init` writes one.")
    try:
        job = toml.convert(tables, Job, FORMAT, "`hetps init` writes an example.")
        job = complete(job, folder)
        msgspec.msgpack.encode(job, enc_hook=str)  # As it travels to the ranks.
    except UnicodeEncodeError as error:
        raise InputError(f"{error.object!a:.200} is not UTF-8; rename or retype it.") from None
    except OverflowError:
        raise InputError("a whole number does not fit in 64 bits; choose a smaller one.") from None
    except OSError as error:
        raise InputError(f"{error.filename!r:.200} is no usable path: {error.strerror}.") from None
    return job


def _apply(setting: str, tables: dict[str, Any]) -> None:
    key, equals, text = (part.strip() for part in setting.partition("="))
    match = re.fullmatch(r"(\w+)(?:\.(\d{1,9})|\[(\d{1,9})\])?\.(\w+)", key)
    if not equals or not match:
        raise InputError(
            f"--set {setting}: expected TABLE.KEY=VALUE, such as sync.D=2, or "
            "worker.N.KEY=VALUE, such as worker.0.slowdown=3"
        )
    name, number, field = match[1].lower(), match[2] or match[3], match[4]
    if name in _PLANNED and isinstance(plan := tables.get(spelling("plan", tables)), dict):
        plan.pop(spelling("samples_per_second", plan), None)
    found = tables.setdefault(spelling(name, tables), {})
    chosen = found if isinstance(found, list) else [found]
    if number:
        if int(number) >= len(chosen):
            raise InputError(f"--set {setting}: the [[{name}]] tables are 0 to {len(chosen) - 1}")
        chosen = [chosen[int(number)]]
    for table in chosen:
        if not isinstance(table, dict):
            raise InputError(f"--set {setting}: {name} is not a table")
        for replaced in (field, *_ALTERNATIVES.get(f"{name}.{field.lower()}", [])):
            table.pop(spelling(replaced, table), None)
        table[field] = _value(text)


def _value(text: str) -> Any:
    """A TOML value, or else the text itself: the shell has often taken the quotes."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        (value,) = toml.loads(f"value = {text}").values()
    except ValueError:
        return text
    return value
