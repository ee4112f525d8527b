"""The arguments that several commands take."""

import argparse
from pathlib import Path

from hetps._core.errors import InputError
from hetps._formats import cluster_file
from hetps._formats.cluster import Cluster


def add_job(parser: argparse.ArgumentParser, several: bool = False) -> None:
    parser.add_argument(
        "job",
        type=Path,
        nargs="+" if several else None,
        metavar="JOB",
        help="a TOML file; `hetps init` writes one",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a key of the job, such as sync.D=2 or worker.0.slowdown=3",
    )


def add_cluster(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cluster",
        type=Path,
        metavar="FILE",
        help="the devices and links, as `hetps profile` or `hetps init cluster` writes them "
        "(default: the job's own devices, at typical speeds)",
    )


def add_simulation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--simulate",
        action="store_true",
        help="run in this process on a virtual clock, without MPI",
    )
    parser.add_argument(
        "--timing-only", action="store_true", help="simulate without the arithmetic, at any size"
    )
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
    """Returns the line that says so."""
    try:
        path.write_text(text, encoding="utf-8", errors="surrogateescape")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; name another file.") from None
    return f"wrote {path}"
