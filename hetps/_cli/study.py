"""Rerun HetPipe's studies, or map out when staleness pays."""

import argparse
import shlex
import shutil
from pathlib import Path

from hetps._cli import describe, options
from hetps._core.errors import InputError, suggest

_MARK = "study.txt"


def add(parser: options.Parser) -> None:
    parser.add_argument("study", choices=("hetpipe", "staleness"))
    parser.option("--only", "NAME", str, "run only this part; may be repeated", action="append")
    parser.switch("--quick", "a smaller study, which needs neither PyTorch nor a download")
    parser.option("--out", "DIR", Path, "a folder to fill, or to go on in (default: runs/STUDY)")
    parser.option("--cluster", "FILE", Path, "for hetpipe: other hosts than the paper's")
    real = "make the reported runs for real, with this command, such as 'mpirun -f {hosts}'"
    parser.option("--launcher", "CMD", str, real)
    images = "for hetpipe: train the full-sized models on this folder of images"
    parser.option("--images", "DIR", Path, images)


def run(args: argparse.Namespace) -> int:
    from hetps._study import report, staleness  # Matplotlib is slow to import.
    from hetps._study.hetpipe import study as hetpipe
    from hetps._study.runner import Runner

    study = hetpipe if args.study == "hetpipe" else staleness
    for name in (name for name in args.only or () if name not in study.PARTS):
        raise InputError(f"--only cannot be {name!r}. {suggest(name, study.PARTS)}")
    if study is staleness and (args.cluster or args.images):
        raise InputError("--cluster and --images are for the study hetpipe; remove them.")
    _check_launcher(args.launcher)
    parts, cluster = [n for n in study.PARTS if n in (args.only or [n])], options.cluster(args)
    out = args.out or Path("runs", args.study + "-quick" * args.quick)
    _claim(out, args.study)
    with Runner(out, args.launcher) as runner:
        if study is hetpipe:
            tables = hetpipe.run(runner, parts, args.quick, cluster, args.images)
        else:
            tables = staleness.run(runner, parts, args.quick)
    tables = [table for table in (*tables, runner.predictions()) if table.rows]
    for table in tables:
        print(table.title, *describe.table(table.as_text()), "", sep="\n")
    print(f"wrote {report.write(out, study.TITLE, tables)}")
    return 0


def _check_launcher(command: str | None) -> None:
    try:
        words = shlex.split("true" if command is None else command)
    except ValueError as error:
        raise InputError(f"--launcher is no command ({error}); check its quotes.") from None
    if not words or not shutil.which(words[0]):
        raise InputError(f"--launcher: there is no program {''.join(words[:1])!r}; name another.")


def _claim(folder: Path, study: str) -> None:
    """A study replaces files, so it takes only an empty folder, or one of its own."""
    mark, text = folder / _MARK, f"`hetps study {study}` goes on in this folder.\n"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (mark.is_file() and mark.read_bytes() == text.encode()):
            raise InputError(f"{folder} holds other files; name another folder with --out.")
        mark.write_text(text)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}; name another.") from None
