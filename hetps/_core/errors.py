"""The exception types, and helpers that word their messages."""

import difflib
from collections.abc import Iterable, Sequence

from hetps._core.log import logger


class HetpsError(Exception):
    """The base class of every error that hetps reports.

    The message names the cause, and says what to do about it.
    """

    __module__ = "hetps"


class MismatchError(HetpsError):
    """The ranks disagree on a collective: on which one, or on its arguments, dtype or shape.

    Every rank raises it, and the message lists what each rank passed. `out` has not been written
    to, and the communicator can still be used.
    """

    __module__ = "hetps"


class PeerTimeoutError(HetpsError):
    """Another rank did not arrive within the timeout, or has exited.

    The message names that rank, its host and the call. The ranks are now out of step, so the
    communicator cannot be used again.
    """

    __module__ = "hetps"


class InputError(HetpsError):
    """Bad arguments, job file or data. The command exits with status 2, not the usual 1."""


def warn(message: str) -> None:
    """Logs a problem that the run survives. Give `message` without a full stop."""
    logger.warning(message)


def suggest(word: object, choices: Iterable[str]) -> str:
    """Advice for a misspelt `word`: the nearest choice if one is near, and then all choices."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    guess = f"Did you mean {by_lower_case[near[0]]!r}? " if near else ""
    return f"{guess}Choose from: {', '.join(by_lower_case.values())}."


def listed(names: Sequence[str]) -> str:
    """The first dozen names, and how many more there are."""
    return ", ".join(names[:12]) + f" and {len(names) - 12} more" * (len(names) > 12)


def count(number: int, noun: str) -> str:
    """A number with its noun: '1 stage', '2 stages', '1,024 minibatches'."""
    ending = "" if number == 1 else "es" if noun.endswith(("ch", "s")) else "s"
    return f"{number:,} {noun}{ending}"
