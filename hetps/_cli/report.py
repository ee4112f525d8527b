"""Draw runs and benchmark results on one self-contained page."""

import argparse
import json
from pathlib import Path

from hetps._bench import reading
from hetps._bench.results import BenchmarkResults
from hetps._cli import options
from hetps._core.errors import InputError
from hetps._sweep import sweep
from hetps._train import folder as run_folder
from hetps._train import job_file


def add(parser: options.Parser) -> None:
    what = "a run's or a sweep's folder, a benchmark's results, or a folder of results as JSON"
    parser.option("paths", "PATH", Path, what, nargs="+")
    parser.option("--out", "FILE", Path, "(default: %(default)s)", default="report.html")


def run(args: argparse.Namespace) -> int:
    # Matplotlib is slow to import.
    from hetps._report import acceptance, page
    from hetps._sweep.results import SweepResults

    parts: list[str] = []
    results: list[tuple[str, BenchmarkResults]] = []
    for path in args.paths:
        if (path / sweep.FILE_NAME).is_file():
            parts += SweepResults(sweep.Sweep.open(path)).parts()
            continue
        if (path / job_file.FILE_NAME).is_file():
            try:
                summary = json.loads((path / run_folder.SUMMARY).read_bytes())
                parts += page.run_parts(path, job_file.load(path / job_file.FILE_NAME), summary)
            except (OSError, ValueError, KeyError) as error:
                raise InputError(f"{path} is not the folder of a finished run: {error}") from None
            continue
        files = sorted([*path.glob("*.json"), *path.glob("*.json.gz")]) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path} holds neither a run nor any benchmark's JSON.")
        for file, (benchmarks, links, whole) in ((each, reading.read(each)) for each in files):
            if links:
                parts += acceptance.parts(str(file), links, whole)
            results += [] if whole else [(str(file), each) for each in benchmarks]
    options.check_free(args.out, page.MARK)
    text = page.page("hetps report", [*parts, *page.benchmark_parts(results)])
    print(options.write(args.out, text))
    return 0
