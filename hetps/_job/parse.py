"""From TOML tables to a `Job`, with errors in the terms of the file."""

import re
from typing import Any

import msgspec
from msgspec import inspect

from hetps._errors import InputError, suggest
from hetps._job.spec import FORMAT, Job

_PLAIN_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}
_OTHER_NAMES = {
    "learning_rate": "lr",
    "wd": "weight_decay",
    "layers": "sizes",
    "batch": "batch_size",
}


def parse(tables: dict[str, Any]) -> Job:
    version = tables.get("format", FORMAT)
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"format {version} is from a later hetps; upgrade to run this job.")
    if not tables.keys() & {"model", "data", "worker"}:
        raise InputError("a job needs [model], [data] and one [[worker]]; `hetps init` writes one.")
    if isinstance(tables.get("worker"), dict):
        raise InputError("write [[worker]] with double brackets: there is one per virtual worker.")
    try:
        return msgspec.convert(_check_words(tables, inspect.type_info(Job), ""), Job)
    except msgspec.ValidationError as error:
        raise InputError(_reword(str(error), tables)) from None


def _check_words(value: Any, kind: inspect.Type, where: str) -> Any:
    """Refuses unknown keys and choices with a suggestion, which msgspec would not give."""
    if isinstance(kind, inspect.UnionType):
        for option in kind.types:
            value = _check_words(value, option, where)
    elif isinstance(kind, inspect.StructType) and isinstance(value, dict):
        fields = {field.name: field.type for field in kind.fields}
        for key in value.keys() - fields.keys():
            raise InputError(_unknown_key(key, where, list(fields)))
        return {k: _check_words(v, fields[k], f"{where}.{k}".lstrip(".")) for k, v in value.items()}
    elif isinstance(kind, inspect.VarTupleType) and isinstance(value, list):
        return [_check_words(v, kind.item_type, f"{where}[{n}]") for n, v in enumerate(value)]
    elif isinstance(kind, inspect.LiteralType):
        choices = [str(choice) for choice in kind.values]
        word = value.strip().lower() if isinstance(value, str) else value
        if word not in choices:
            raise InputError(f"{where} cannot be {value!r}. {suggest(value, choices)}")
        return word
    return value


def _unknown_key(key: str, where: str, known: list[str]) -> str:
    job, meant = inspect.type_info(Job), _OTHER_NAMES.get(key.lower(), key)
    assert isinstance(job, inspect.StructType)
    homes = [
        f"[{table.name}]" if table.type is kind else f"[[{table.name}]]"
        for table in job.fields
        if isinstance(kind := getattr(table.type, "item_type", table.type), inspect.StructType)
        and key in (field.name for field in kind.fields)
    ]
    advice = f"It belongs under {' or '.join(homes)}." if homes else suggest(meant, known)
    return f"unknown key {key!r}{f' in {where}' if where else ''}. {advice}"


def _reword(message: str, tables: dict[str, Any]) -> str:
    problem, _, path = message.partition(" - at `$.")
    where = path.rstrip("`")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        return f"{where or 'the job'} needs {missing[1]!r}; `hetps init` writes an example."
    value: Any = tables
    for step in re.findall(r"\w+", where):
        value = value[int(step) if isinstance(value, list) else step]
    expected = re.sub(
        r"`([^`]+)`",
        lambda match: " or ".join(
            _PLAIN_WORDS.get(word, word) for word in match[1].split(" | ") if word != "null"
        ),
        problem.removeprefix("Expected ").partition(", got ")[0],
    )
    return f"{where} must be {expected}, not {repr(value)[:80]}."
