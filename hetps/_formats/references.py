"""Finds and imports the user's functions, which a job names as "module:function"."""

import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from hetps._core.errors import InputError

FROM_PYTHON = "hetps.train:argument"
"""What a job says in place of an object that was passed to `hetps.train`."""

_passed: dict[str, Any] = {}


@contextmanager
def passing(functions: Mapping[str, Any]) -> Iterator[None]:
    """Within this context, `FROM_PYTHON` under one of these job keys means that key's function."""
    _passed.update(functions)
    try:
        yield
    finally:
        _passed.clear()


def locate(reference: str | None, key: str, folder: Path) -> str | None:
    """Makes a reference absolute if its module is in `folder`, so that any job.toml finds it."""
    if reference is None:
        return None
    module, _, function = reference.rpartition(":")
    if not module or not function.isidentifier() or "\0" in module:
        raise InputError(f'{key} must be "module:function", not {reference!r}.')
    beside = folder / (module if module.endswith(".py") else module.replace(".", "/") + ".py")
    if module.endswith(".py") or beside.is_file():
        module = str(beside.expanduser().resolve())
    return f"{module}:{function}"


def load(reference: str, key: str) -> Callable[..., Any]:
    """Imports the function. `key` is the job key that names it."""
    location, _, name = reference.rpartition(":")
    if reference == FROM_PYTHON and key not in _passed:
        raise InputError(f"{key} was an argument of hetps.train; name it as 'module:function'.")
    try:
        function = _passed.get(key) or getattr(_import(location, key), name, None)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"{key}: cannot import {location}: {explain(error)}") from None
    if not callable(function):
        raise InputError(f"{key}: {location} has no function {name!r}.")
    return function  # type: ignore[no-any-return]


def explain(error: BaseException) -> str:
    """Summarises an exception in a line, and adds the last frame in the user's own code."""
    libraries = (str(Path(__file__).parent.parent), sys.prefix, sys.base_prefix, "<")
    frames = traceback.extract_tb(error.__traceback__)
    places = [frame for frame in frames if not frame.filename.startswith(libraries)] or [
        frame for frame in frames if frame.name == "forward"
    ]
    text = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
    if not places or isinstance(error, SyntaxError):
        return text
    return f"{text}\n  at {places[-1].filename}, line {places[-1].lineno}: {places[-1].line}"


def _import(location: str, key: str) -> ModuleType:
    if location.endswith(".py"):
        if not (path := Path(location)).is_file():
            raise InputError(f"{key}: {path} does not exist.")
        return _import_file(path, path.stat().st_mtime_ns)
    try:
        return importlib.import_module(location)
    except ModuleNotFoundError as error:
        if not f"{location}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"{key}: there is no {location}.py beside the job file, and no such module."
        ) from None


@functools.cache
def _import_file(path: Path, changed: int) -> ModuleType:
    """Imports a file once. `changed` is part of the cache's key, so an edit is noticed."""
    spec = spec_from_file_location(path.stem, path)
    assert spec
    assert spec.loader
    sys.path.insert(0, str(path.parent))
    module = module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module
