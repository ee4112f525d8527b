"""Imports Hugging Face's libraries, which only some jobs need."""

import functools
import importlib
from typing import Any

from hetps._core.errors import InputError


def optional(module: str, needed_by: str) -> Any:
    """Imports a module, or says which key of the job needs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise InputError(f"{needed_by} needs {package} ({error}); pip install {package}") from None


@functools.cache
def load_transformers() -> Any:
    """Without its progress bars and notes, which every rank would print."""
    transformers = optional("transformers", "a Hugging Face model or tokenizer")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
