"""The `hetps` command line, which parses arguments and prints results.

Each subcommand is a module. Its docstring is its help text, `add` declares its arguments, and `run`
returns its exit status. The work itself is done in the packages below this one.
"""

import io
import socket
import sys
import time
from collections.abc import Sequence
from importlib import import_module

from hetps import __version__
from hetps._cli.options import Parser
from hetps._comm.transport import supervisor
from hetps._comm.transport.world import is_first_rank, launcher
from hetps._core.errors import HetpsError, InputError
from hetps._core.processes import exit_as_error
from hetps._launch import streams

_NAMES = "demo init train audit profile plan sweep study bench compare report doctor"
_COMMANDS = {name: import_module(f"{__name__}.{name}") for name in _NAMES.split()}
_SERIAL = {"init", "audit", "plan", "study", "compare", "report"}
"""Under a launcher, these commands run on the first rank alone."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0 for success, 2 for bad input, and 1 for another failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not suit the locale.
    if started := launcher():
        supervisor.connect(f"rank {started.rank} on {socket.gethostname()}")
    try:
        with streams.tolerating_closed_pipes():
            status = _run(list(sys.argv[1:] if argv is None else argv))
    except Exception:
        supervisor.tell("failed")  # Or the supervisor would take this rank for killed.
        raise
    supervisor.tell("ended", str(status))
    return status


def _run(words: list[str]) -> int:
    parser = Parser(
        prog="hetps",
        description="Train one model across unequal devices, and benchmark collectives.",
        epilog="Under mpirun or srun a command uses the ranks it is given; else it starts its own.",
    )
    parser.add_argument("--version", action="version", version=f"hetps {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", dest="command")
    by_name = {}
    for name, module in _COMMANDS.items():
        text = module.__doc__
        by_name[name] = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        by_name[name].set_defaults(run=module.run, words=words, main=main)
        module.add(by_name[name])
    try:
        args, unknown = parser.parse_known_args(words)
        if unknown:
            by_name.get(args.command, parser).error(f"unknown arguments: {' '.join(unknown)}")
        if args.command is None:
            parser.print_help()
            return 2
        if args.command in _SERIAL and not is_first_rank():
            return 0
        with exit_as_error():
            return int(args.run(args))
    except HetpsError as error:
        return _report(error)
    except KeyboardInterrupt:
        return 130


def _report(error: HetpsError) -> int:
    """Prints an error once for all ranks, and returns its exit status."""
    if is_first_rank():
        print(f"hetps: {error}", file=sys.stderr, flush=True)
    else:
        # A launcher may end the job at the first failure, before rank 0 has said why.
        time.sleep(0.5)
    return 2 if isinstance(error, InputError) else 1
