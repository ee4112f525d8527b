"""Write a commented job file, or cluster file."""

import argparse
from pathlib import Path

from hetps._cli import options
from hetps._core.errors import InputError, suggest

TEMPLATES = {p.stem: p for p in sorted(Path(__file__).with_name("templates").glob("*.toml"))}


def _template(word: str) -> str:
    if word in TEMPLATES:
        return word
    advice = f"To name the file, use --out {word}." if "." in word else suggest(word, TEMPLATES)
    raise argparse.ArgumentTypeError(f"there is no template {word!r}. {advice}")


def add(parser: options.Parser) -> None:
    names = f"{', '.join(TEMPLATES)} (default: digits)"
    parser.option("template", "TEMPLATE", _template, names, nargs="?", default="digits")
    parser.option("--out", "FILE", Path, "(default: job.toml, or cluster.toml)")


def run(args: argparse.Namespace) -> int:
    is_job = args.template != "cluster"
    args.out = args.out or Path("job.toml" if is_job else "cluster.toml")
    try:
        with args.out.open("xb") as file:
            file.write(TEMPLATES[args.template].read_bytes())
    except OSError as error:
        raise InputError(
            f"cannot write {args.out}: {error.strerror}; name another file with --out."
        ) from None
    use = "run it with: hetps train" if is_job else "use it with: hetps plan JOB --cluster"
    print(f"wrote {args.out}; {use} {args.out}")
    return 0
