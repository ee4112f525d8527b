"""The argument parser, the arguments that several commands take, and their output files."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from hetps._comm.transport.world import is_first_rank
from hetps._core.errors import InputError
from hetps._formats import cluster_file
from hetps._formats.cluster import Cluster


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `InputError`, and prints help on the first rank only."""

    def error(self, message: str) -> NoReturn:
        usage = " ".join(self.format_usage().split())
        raise InputError(f"{message}\n{usage}")

    def print_help(self, file: object = None) -> None:
        if is_first_rank():
            super().print_help()

    def option(
        self, name: str, metavar: str, type: Callable[[str], object], help: str, **more: Any
    ) -> None:
        """Adds an argument that takes a value."""
        self.add_argument(name, metavar=metavar, type=type, help=help, **more)

    def switch(self, name: str, help: str) -> None:
        """Adds a flag that takes no value."""
        self.add_argument(name, action="store_true", help=help)


def add_job(parser: Parser, nargs: str | None = None) -> None:
    parser.option("job", "JOB", Path, "a TOML file; `hetps init` writes one", nargs=nargs)
    change = "change a key of the job, such as sync.D=2 or worker.0.slowdown=3"
    parser.option("--set", "KEY=VALUE", str, change, action="append", default=[])


def add_cluster(parser: Parser) -> None:
    what = "the devices and links, as `hetps profile` or `hetps init cluster` writes them"
    default = "the job's own devices, at typical speeds"
    parser.option("--cluster", "FILE", Path, f"{what} (default: {default})")


def add_simulation(parser: Parser) -> None:
    parser.switch("--simulate", "run in this process on a virtual clock, without MPI")
    parser.switch("--timing-only", "simulate without the arithmetic, at any size")
    add_cluster(parser)


def simulates(args: argparse.Namespace) -> bool:
    return bool(args.simulate or args.timing_only or args.cluster)


def cluster(args: argparse.Namespace) -> Cluster | None:
    return cluster_file.load(args.cluster) if args.cluster else None


def check_free(path: Path, mark: str, option: str = "--out") -> None:
    """A command replaces only what it wrote itself: a file that has its `mark` near the start."""
    try:
        if path.exists():
            with path.open("rb") as file:
                if mark.encode() not in file.read(1024):
                    raise InputError(f"{path} exists already; name another file with {option}.")
        elif not path.absolute().parent.is_dir():
            raise InputError(f"there is no folder {path.parent}; name another file with {option}.")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; name another file.") from None


def write(path: Path, text: str) -> str:
    """Writes a file, and returns the line that tells the user so."""
    try:
        path.write_text(text, encoding="utf-8", errors="surrogateescape")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; name another file.") from None
    return f"wrote {path}"
