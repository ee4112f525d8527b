"""The logger "hetps", through which all warnings, notes and progress lines go.

Until a program configures `logging`, the records are printed:

    logger.warning("x")    hetps: warning: x.    on stderr
    logger.info("x")       hetps: x.             on stderr
    progress.info("x")     x                     on stdout
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("hetps")
progress = logger.getChild("progress")


class _ConsoleHandler(logging.Handler):
    """Prints the records that no handler of the program's own will get."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) > 1 or (logger.propagate and logging.root.handlers):
            return
        if record.name == progress.name:
            print(record.getMessage(), flush=True)
        else:
            level = "warning: " if record.levelno == logging.WARNING else ""
            print(f"hetps: {level}{record.getMessage()}.", file=sys.stderr, flush=True)


logger.addHandler(_ConsoleHandler())
logger.setLevel(logger.level or logging.INFO)


@contextmanager
def always_printed() -> Iterator[None]:
    """Keeps a command's output the same when the user's model configures the root logger."""
    propagate, logger.propagate = logger.propagate, False
    try:
        yield
    finally:
        logger.propagate = propagate
