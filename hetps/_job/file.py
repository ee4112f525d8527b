"""Reading and writing job files."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from hetps._errors import InputError
from hetps._job.complete import complete
from hetps._job.parse import parse
from hetps._job.spec import Job
from hetps._text import read_text

FILE_NAME = "job.toml"
MAX_BYTES = 16 << 20

# Setting a key from the command line removes the keys that it stands in for.
_ALTERNATIVES = {
    "train.epochs": ["steps"],
    "train.steps": ["epochs"],
    "model.name": ["torch"],
    "model.depth": ["sizes"],
    "model.torch": ["name", "sizes", "depth", "width", "classes", "batch_norm", "dropout"],
    "data.name": ["train", "test", "dataset"],
    "data.train": ["name", "path", "dataset"],
    "data.dataset": ["name", "path", "train", "test"],
}


def load(path: Path, settings: Iterable[str] = ()) -> Job:
    """The job in a file, with `KEY=VALUE` settings applied and its defaults filled in."""
    tables = _read(path)
    for setting in settings:
        _apply(setting, tables)
    try:
        return complete(parse(tables), path.absolute().parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def dumps(job: Job) -> str:
    return tomli_w.dumps(_without_none(msgspec.to_builtins(job)))


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return [_without_none(item) for item in value] if isinstance(value, list | tuple) else value


def _read(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_BYTES, "`hetps init` writes a job file.")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path} is not valid TOML: {reason}. `hetps init` writes one.") from None


def _apply(setting: str, tables: dict[str, Any]) -> None:
    key, equals, text = (part.strip() for part in setting.partition("="))
    match = re.fullmatch(r"(\w+)(?:\.(\d{1,9})|\[(\d{1,9})\])?\.(\w+)", key)
    if not equals or not match:
        raise InputError(
            f"--set {setting}: expected TABLE.KEY=VALUE, such as sync.D=2, or "
            "worker.N.KEY=VALUE, such as worker.0.slowdown=3"
        )
    name, number, field = match[1], match[2] or match[3], match[4]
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
        table[field] = _value(text)


def _value(text: str) -> Any:
    """A TOML value, or else the text itself: the shell has often taken the quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text
