"""Reads and writes TOML files as typed tables. Errors name the file's own keys and values."""

import functools
import re
import tomllib
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from hetps._core.errors import InputError, suggest
from hetps._core.text import read_text, spelling

T = TypeVar("T")

MAX_BYTES = 16 << 20
MAX_DEPTH = 32

_TOO_DEEP = f"it is nested too deeply, over {MAX_DEPTH} levels"
# tomllib's time and memory grow with the square of a dotted key's length.
_LONG_KEY = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+)""" + f"{{{MAX_DEPTH}}}"
)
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
_type_info: Callable[[Any], inspect.Type] = functools.cache(inspect.type_info)


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The base class of a TOML table: immutable, and without unknown keys."""


def read(path: Path, advice: str) -> dict[str, Any]:
    """Parses a file. Raises `InputError`, whose message ends with `advice`."""
    text = read_text(path, MAX_BYTES, advice)
    try:
        return loads(text)
    except ValueError as error:
        reason = f"{str(error)[-200:]}{_culprit(text, str(error))}"
        raise InputError(f"{path} is not valid TOML: {reason}. {advice}") from None


def loads(text: str) -> dict[str, Any]:
    """Parses TOML. Raises ValueError if it is invalid, too deep, or has too large a number."""
    if _LONG_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    try:
        tables = tomllib.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    _check_limits(tables, MAX_DEPTH)
    return tables


def _check_limits(value: object, depth: int) -> None:
    if isinstance(value, int) and value.bit_length() > 64:
        raise ValueError("a whole number has over 64 bits")
    if isinstance(value, dict | list):
        if not depth:
            raise ValueError(_TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            _check_limits(item, depth - 1)


def _culprit(text: str, message: str) -> str:
    """Quotes the faulty line, and names a non-ASCII lookalike such as a curly quote."""
    if not (place := re.search(r"at line (\d+), column (\d+)\)\Z", message)):
        return ""
    line = text.split("\n", int(place[1]))[int(place[1]) - 1]
    there = line[int(place[2]) - 1 :][:1]
    name = "" if there.isascii() else unicodedata.name(there, "").lower()
    return f": {line[:80]!r}" + f"; retype its {name} in ASCII" * bool(name)


def dumps(tables: object) -> str:
    """Formats tables as TOML. Keys that are None are left out, and quantities get their units."""
    import tomlkit  # Only one rank writes.

    return tomlkit.dumps(_without_none(msgspec.to_builtins(tables, enc_hook=str)))


def without_defaults(table: Any) -> Any:
    """The table without the keys that have their default values, but with `format`."""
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
    """Validates parsed TOML, and returns it as a `kind`.

    `newest` is the latest `format` that this version reads. `advice` is given for a missing key.
    """
    version = tables.get(spelling("format", tables), newest)
    if isinstance(version, int) and version > newest:
        raise InputError(f"format {version} is from a later hetps; upgrade to read it.")
    whole = _type_info(kind)
    checked = _check_words(tables, whole, "", whole)
    try:
        return msgspec.convert(checked, kind, dec_hook=lambda unit, text: unit.parse(text))
    except msgspec.ValidationError as error:
        raise InputError(_reword(str(error), checked, kind, advice)) from None


def _check_words(value: Any, kind: inspect.Type, where: str, whole: inspect.Type) -> Any:
    """Mends the letter case of keys and choices, and refuses unknown ones with a suggestion."""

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
        for key in (key for key in value if spelling(key, fields) not in fields):
            raise InputError(_unknown_key(key, where, list(fields), whole))
        given = ((name, spelling(name, value)) for name in fields)
        return {n: check(value[key], fields[n], f".{n}") for n, key in given if key in value}
    elif isinstance(kind, inspect.VarTupleType) and isinstance(value, list | tuple):
        return [check(item, kind.item_type, f"[{n}]") for n, item in enumerate(value)]
    elif isinstance(kind, inspect.VarTupleType) and isinstance(value, dict):
        if isinstance(kind.item_type, inspect.StructType):
            raise InputError(f"write [[{where}]] with double brackets: there may be several.")
    elif isinstance(kind, inspect.LiteralType):
        choices = {str(choice).lower(): str(choice) for choice in kind.values}
        if not isinstance(value, str) or (word := value.strip().lower()) not in choices:
            advice = suggest(str(value)[:80], choices.values())
            raise InputError(f"{where} cannot be {repr(value)[:80]}. {advice}")
        return choices[word]
    return value


def _unknown_key(key: str, where: str, known: list[str], whole: inspect.Type) -> str:
    assert isinstance(whole, inspect.StructType)
    homes = [
        f"[{table.name}]" if table.type is kind else f"[[{table.name}]]"
        for table in whole.fields
        if isinstance(kind := getattr(table.type, "item_type", table.type), inspect.StructType)
        and key.lower() in (field.name.lower() for field in kind.fields)
    ]
    meant = _OTHER_NAMES.get(key.lower(), key[:80])
    advice = f"It belongs under {' or '.join(homes)}." if homes else suggest(meant, known)
    return f"unknown key {key[:80]!r}{f' in {where}' if where else ''}. {advice}"


def _reword(message: str, tables: dict[str, Any], kind: type, advice: str) -> str:
    """Turns msgspec's message into one about the file's keys and values."""
    place = re.search(r" - at `\$\.([^`]*)`\Z", message)
    problem, where = (message[: place.start()], place[1]) if place else (message, "")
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
