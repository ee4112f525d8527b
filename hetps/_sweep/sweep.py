"""Keeps a sweep's folder, and runs the points that have no result yet.

sweep.json       the runs, and whether they are simulated
runs/NAME.toml   a run's job; whoever runs it holds a lock on this file
runs/NAME/       its folder, which is done once it has a summary
runs/NAME.log    what its ranks printed
runs/NAME.error  why it failed
"""

import json
import shutil
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from hetps._core import durable
from hetps._core.errors import HetpsError, InputError
from hetps._core.processes import exit_as_error
from hetps._core.text import as_text, read_text, reading
from hetps._formats import toml
from hetps._formats.job import Job
from hetps._sweep.grid import Point, Variant
from hetps._train import folder as run_folder
from hetps._train import job_file

FORMAT = 1
FILE_NAME = "sweep.json"

Runner = Callable[[Job, Path], object]
"""Runs a job into a folder, and raises if it fails. FOLDER.toml holds the same job."""


class SweepManifest(msgspec.Struct, kw_only=True):
    """The contents of sweep.json: the runs, and how they are run."""

    format: int = FORMAT
    how: Literal["real", "simulated", "timing-only"]
    cluster: str | None = None
    """A digest of the cluster file, if there is one."""
    target: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    points: Annotated[list[Point], msgspec.Meta(min_length=1)]


class Sweep:
    """A sweep's folder. Several processes may work on it at once, each on runs that it locks."""

    def __init__(self, folder: Path, manifest: SweepManifest) -> None:
        self.folder, self.manifest = folder, manifest

    @classmethod
    def open(cls, folder: Path) -> "Sweep":
        path, advice = folder / FILE_NAME, "Remove it, and sweep again."
        with reading(path, advice):
            tables = json.loads(read_text(path, toml.MAX_BYTES, advice))
            if tables["format"] > FORMAT:
                raise InputError(f"{folder} is from a later hetps; upgrade to read it.")
            return cls(folder, msgspec.convert(tables, SweepManifest))

    @classmethod
    def begin(cls, folder: Path, manifest: SweepManifest, variants: Sequence[Variant]) -> "Sweep":
        """Creates the sweep, or resumes it. It may gain runs, but its jobs must not change."""
        sweep = cls(folder, manifest)
        if (folder / FILE_NAME).exists():
            earlier = cls.open(folder).manifest
            if (earlier.how, earlier.cluster) != (manifest.how, manifest.cluster):
                raise InputError(
                    f"{folder} holds {earlier.how} runs"
                    + " on another cluster" * (earlier.how == manifest.how)
                    + "; name another folder with --out."
                )
        elif not all(path.name.startswith(FILE_NAME) for path in folder.glob("*")):
            run_folder.check_unused(folder)
        for point, job in variants:
            stored = sweep.beside(point, ".toml")
            if stored.exists() and job_file.load(stored) != job:
                raise InputError(
                    f"the job is no longer that of {stored}; name another folder with --out."
                )
        encoded = msgspec.json.format(msgspec.json.encode(manifest))
        replace_file(folder / FILE_NAME, encoded.decode())
        for point, job in variants:
            if isinstance(job, InputError):
                replace_file(sweep.beside(point, ".error"), f"{job}\n")
            elif not sweep.beside(point, ".toml").exists():
                replace_file(sweep.beside(point, ".toml"), toml.dumps(job))
        return sweep

    def beside(self, point: Point, suffix: str = "") -> Path:
        """The path of a run's folder or, with `suffix`, of a file beside that folder."""
        return self.folder / "runs" / f"{point.name}{suffix}"

    def summary(self, point: Point) -> dict[str, Any] | None:
        """The run's summary, or None if it has not finished."""
        summary = run_folder.read_summary(self.beside(point))
        return None if summary and summary["stopped"] == "interrupted" else summary

    def error(self, point: Point) -> str | None:
        """Why the run failed, if it did."""
        path = self.beside(point, ".error")
        return as_text(path.read_bytes()).strip() if path.exists() else None

    def run(self, point: Point, job: Job, runner: Runner, retry: bool) -> bool:
        """Runs one point, and records any failure.

        Returns False if the point is done, is locked by another process, or has failed and is not
        to be retried.
        """
        with self.beside(point, ".toml").open("rb+") as claim:
            if not durable.lock(claim):
                return False
            if self.summary(point) or (self.error(point) and not retry):
                return False
            self.beside(point, ".error").unlink(missing_ok=True)
            shutil.rmtree(self.beside(point), ignore_errors=True)
            try:
                with exit_as_error():
                    runner(job, self.beside(point))
            except Exception as error:
                text = f"{error}\n" if isinstance(error, HetpsError) else traceback.format_exc()
                replace_file(self.beside(point, ".error"), text)
            if not self.summary(point) and not self.error(point):
                raise KeyboardInterrupt
        return True


def replace_file(path: Path, text: str) -> None:
    """Writes a file atomically, since several processes may be reading and writing it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        durable.replace(path, text.encode(errors="replace"))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; name another folder.") from None
