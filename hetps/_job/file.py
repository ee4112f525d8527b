"""Reading and writing job files."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hetps import _tables
from hetps._errors import InputError
from hetps._job.complete import complete
from hetps._job.spec import FORMAT, Job

FILE_NAME = "job.toml"

# Setting a key from the command line removes the keys that it stands in for.
_ALTERNATIVES = {
    "train.epochs": ["steps"],
    "train.steps": ["epochs"],
    "checkpoint.every_steps": ["every_minutes"],
    "checkpoint.every_minutes": ["every_steps"],
    "model.name": ["torch"],
    "worker.devices": ["shares", "splits"],
    "model.depth": ["sizes"],
    "model.torch": ["name", "sizes", "depth", "width", "classes", "batch_norm", "dropout"],
    "data.name": ["train", "test", "dataset", "shape", "samples", "classes"],
    "data.train": ["name", "path", "dataset", "shape", "samples", "classes"],
    "data.dataset": ["name", "path", "train", "test", "shape", "samples", "classes"],
}
# A plan's predicted speed does not hold once one of these has changed.
_PLANNED = ("model", "sync", "pipeline", "memory", "worker")


def load(path: Path, settings: Iterable[str] = ()) -> Job:
    """The job in a file, with `KEY=VALUE` settings applied and its defaults filled in."""
    tables = _tables.read(path, "`hetps init` writes a job file.")
    for setting in settings:
        _apply(setting, tables)
    try:
        return parse(tables, path.absolute().parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def loads(text: str) -> Job:
    """A job that hetps has written, whose paths are absolute."""
    try:
        return parse(tomllib.loads(text), Path.cwd())
    except (ValueError, RecursionError) as error:
        raise InputError(f"a stored job is not valid TOML: {error}") from None


def parse(tables: dict[str, Any], folder: Path) -> Job:
    """`folder` is where relative paths start."""
    if not tables.keys() & {"model", "data", "worker", "format"}:
        raise InputError("a job needs [model], [data] and one [[worker]]; `hetps init` writes one.")
    return complete(_tables.convert(tables, Job, FORMAT, "`hetps init` writes an example."), folder)


def _apply(setting: str, tables: dict[str, Any]) -> None:
    key, equals, text = (part.strip() for part in setting.partition("="))
    match = re.fullmatch(r"(\w+)(?:\.(\d{1,9})|\[(\d{1,9})\])?\.(\w+)", key)
    if not equals or not match:
        raise InputError(
            f"--set {setting}: expected TABLE.KEY=VALUE, such as sync.D=2, or "
            "worker.N.KEY=VALUE, such as worker.0.slowdown=3"
        )
    name, number, field = match[1], match[2] or match[3], match[4]
    if name in _PLANNED and isinstance(plan := tables.get("plan"), dict):
        plan.pop("samples_per_second", None)
    found = tables.setdefault(name, {})
    chosen = found if isinstance(found, list) else [found]
    if number:
        if int(number) >= len(chosen):
            raise InputError(f"--set {setting}: the [[{name}]] tables are 0 to {len(chosen) - 1}")
        chosen = [chosen[int(number)]]
    for table in chosen:
        if not isinstance(table, dict):
            raise InputError(f"--set {setting}: {name} is not a table")
        for alternative in _ALTERNATIVES.get(key, []):
            table.pop(alternative, None)
        table[field] = setting_value(text)


def setting_value(text: str) -> Any:
    """A TOML value, or else the text itself: the shell has often taken the quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text
