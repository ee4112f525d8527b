"""TOML files as typed tables, with errors in the terms of the file."""

import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from hetps._errors import InputError, suggest
from hetps._text import read_text

T = TypeVar("T")

MAX_BYTES = 16 << 20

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


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


def read(path: Path, advice: str) -> dict[str, Any]:
    text = read_text(path, MAX_BYTES, advice)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path} is not valid TOML: {reason}. {advice}") from None


def dumps(tables: object) -> str:
    """Keys that are None are left out. A quantity is written as its text."""
    import tomlkit  # Only one rank writes.

    return tomlkit.dumps(_without_none(msgspec.to_builtins(tables, enc_hook=str)))


def without_defaults(table: Any) -> Any:
    """The keys that say something, for a file that people will read. `format` always does."""
    if isinstance(table, tuple):
        return [without_defaults(item) for item in table]
    if not isinstance(table, Table):
        return table
    values = ((field, getattr(table, field.name)) for field in msgspec.structs.fields(table))
    return {f.name: without_defaults(v) for f, v in values if v != f.default or f.name == "format"}


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        pairs = ((key, _without_none(item)) for key, item in value.items())
        return {key: item for key, item in pairs if item is not None and item != {}}
    return [_without_none(item) for item in value] if isinstance(value, list | tuple) else value


def convert(tables: dict[str, Any], kind: type[T], newest: int, advice: str) -> T:
    """`newest` is the latest `format` that this version reads; `advice` is for a missing key."""
    version = tables.get("format", newest)
    if isinstance(version, int) and version > newest:
        raise InputError(f"format {version} is from a later hetps; upgrade to read it.")
    whole = inspect.type_info(kind)
    try:
        checked = _check_words(tables, whole, "", whole)
        return msgspec.convert(checked, kind, dec_hook=lambda unit, text: unit.parse(text))
    except msgspec.ValidationError as error:
        raise InputError(_reword(str(error), tables, kind, advice)) from None


def _check_words(value: Any, kind: inspect.Type, where: str, whole: inspect.Type) -> Any:
    """Refuses unknown keys and choices with a suggestion, which msgspec would not give."""

    def check(item: Any, of: inspect.Type, step: str) -> Any:
        return _check_words(item, of, f"{where}{step}".lstrip("."), whole)

    if isinstance(kind, inspect.UnionType):
        # Words are one option among others only where the value is a word.
        plain = isinstance(value, str) or not any(
            isinstance(t, inspect.BoolType | inspect.DictType) for t in kind.types
        )
        for option in (t for t in kind.types if plain or not isinstance(t, inspect.LiteralType)):
            value = check(value, option, "")
    elif isinstance(kind, inspect.DictType) and isinstance(value, dict):
        return {key: check(item, kind.value_type, f".{key}") for key, item in value.items()}
    elif isinstance(kind, inspect.StructType) and isinstance(value, dict):
        fields = {field.name: field.type for field in kind.fields}
        for key in value.keys() - fields.keys():
            raise InputError(_unknown_key(key, where, list(fields), whole))
        return {key: check(item, fields[key], f".{key}") for key, item in value.items()}
    elif isinstance(kind, inspect.VarTupleType) and isinstance(value, list):
        return [check(item, kind.item_type, f"[{n}]") for n, item in enumerate(value)]
    elif isinstance(kind, inspect.VarTupleType) and isinstance(value, dict):
        if isinstance(kind.item_type, inspect.StructType):
            raise InputError(f"write [[{where}]] with double brackets: there may be several.")
    elif isinstance(kind, inspect.LiteralType):
        choices = {str(choice).lower(): str(choice) for choice in kind.values}
        if not isinstance(value, str) or (word := value.strip().lower()) not in choices:
            raise InputError(f"{where} cannot be {value!r}. {suggest(value, choices.values())}")
        return choices[word]
    return value


def _unknown_key(key: str, where: str, known: list[str], whole: inspect.Type) -> str:
    assert isinstance(whole, inspect.StructType)
    homes = [
        f"[{table.name}]" if table.type is kind else f"[[{table.name}]]"
        for table in whole.fields
        if isinstance(kind := getattr(table.type, "item_type", table.type), inspect.StructType)
        and key in (field.name for field in kind.fields)
    ]
    meant = _OTHER_NAMES.get(key.lower(), key)
    advice = f"It belongs under {' or '.join(homes)}." if homes else suggest(meant, known)
    return f"unknown key {key!r}{f' in {where}' if where else ''}. {advice}"


def _reword(message: str, tables: dict[str, Any], kind: type, advice: str) -> str:
    problem, _, path = message.partition(" - at `$.")
    where = path.rstrip("`")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        return f"{where or f'the {kind.__name__.lower()}'} needs {missing[1]!r}; {advice}"
    if not problem.startswith("Expected ") or "[...]" in where:
        return f"{where.replace('[...]', '')}: {problem}"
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
    expected = re.sub(
        "matching regex.*", "of ASCII letters, digits and marks, without spaces", expected
    )
    return f"{where} must be {expected}, not {repr(value)[:80]}."
