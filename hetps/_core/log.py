"""The logger "hetps", through which all warnings, notes and progress lines go.

    logger.warning("x")    hetps: warning: x.    on stderr
    logger.info("x")       hetps: x.             on stderr
    progress.info("x")     x                     on stdout

Like PyTorch's loggers, it has a handler of its own and does not propagate, so the output is the
same however a model's code configures the root logger. To send the records elsewhere, replace the
logger's `handlers`, or set its `propagate`.
"""

import logging
import sys

logger = logging.getLogger("hetps")
progress = logger.getChild("progress")


class _ConsoleHandler(logging.Handler):
    """Prints to whatever `sys.stdout` and `sys.stderr` are at the time."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == progress.name:
            print(record.getMessage(), flush=True)
        else:
            level = "warning: " if record.levelno == logging.WARNING else ""
            print(f"hetps: {level}{record.getMessage()}.", file=sys.stderr, flush=True)


logger.addHandler(_ConsoleHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False
