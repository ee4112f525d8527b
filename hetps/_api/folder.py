"""A run's folder: claiming it, taking it up again, and the files that end a run."""

import errno
import itertools
import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from hetps import _files, _record, _tables, _trace
from hetps._api import summary as summaries
from hetps._errors import HetpsError, InputError, warn
from hetps._job import file as job_file
from hetps._runtime import metrics
from hetps._runtime.blueprint import Blueprint
from hetps._runtime.checkpoints import WEIGHTS, Checkpoint, Shelf
from hetps._runtime.desk import Desk, Files, Outcome, Progress
from hetps._tensorfile import save_tensors

SUMMARY = "summary.json"
REPORT = "report.html"

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EIO)
_LOCK_SECONDS = 3  # For the ranks of a job that has just been killed to be gone.


def default_name(stem: str, resume: bool = False) -> Path:
    """runs/STEM, or runs/STEM-2 and so on if that is taken. To resume, the last one taken."""
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    pairs = itertools.pairwise(Path("runs", name) for name in names)
    return next(path for path, later in pairs if not (later if resume else path).exists())


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        more = ", go on with --resume" * (folder / job_file.FILE_NAME).exists()
        raise InputError(f"{folder} already exists; name another folder{more}, or remove that one.")


def claim(folder: Path, name: str, content: bytes) -> None:
    """Makes the folder with its first file. Of two runs that try at once, one is refused."""
    with _writable(folder):
        check_unused(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("xb") as file:
            file.write(content)


@contextmanager
def _writable(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}; name another.") from None


def read_summary(folder: Path) -> dict[str, Any] | None:
    """If the run has ended in order."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None
    return summary if isinstance(summary, dict) and "stopped" in summary else None


class RunFolder(ExitStack):
    """Nothing in it changes before `start`. Until it is left, no other run can take it."""

    def __init__(self, path: Path, resume: bool = False) -> None:
        super().__init__()
        self.path, self._resume, self._shelf = path, resume, Shelf(path)
        self._held = False
        self.checkpoint: Checkpoint | None = None
        """The one to go on from."""

    def inspect(self) -> Checkpoint | None:
        record = self.path / _record.FILE_NAME
        began = record.is_file() and (
            (self.path / job_file.FILE_NAME).exists() or not record.stat().st_size
        )
        if self._resume and (began or self._shelf.has_any()):
            self._hold()
            self.checkpoint = self._shelf.latest()
        else:
            check_unused(self.path)
        return self.checkpoint

    def _hold(self) -> None:
        with _writable(self.path):
            record = self.enter_context((self.path / _record.FILE_NAME).open("ab"))
        deadline = time.monotonic() + _LOCK_SECONDS
        while not _files.lock(record):
            if time.monotonic() > deadline:
                raise InputError(
                    f"another run is writing into {self.path}; wait for it, or name another folder."
                )
            time.sleep(0.05)
        self._held = True

    def finished(self, blueprint: Blueprint) -> dict[str, Any] | None:
        """The summary, if this very job has run to its end here."""
        if not self._held or not (summary := read_summary(self.path)):
            return None
        same = job_file.load(self.path / job_file.FILE_NAME) == blueprint.job
        whole = (self.path / WEIGHTS).exists() or not blueprint.model.computes
        if same and whole and summary["stopped"] != "interrupted":
            return summary
        if not self.checkpoint:
            raise InputError(
                f"{self.path} holds a run that has ended, and no checkpoint. Name another folder; "
                f"to go on from its weights there, set model.init to its {WEIGHTS}."
            )
        return None

    def start(self, blueprint: Blueprint) -> None:
        """Cuts the files back to the checkpoint. If that is cut off, it can be done again."""
        if not self._held:
            claim(self.path, _record.FILE_NAME, b"")
            self._hold()
        elif not self.checkpoint:
            warn(f"{self.path} has no checkpoint yet, so training starts from the beginning")
        earlier = self.checkpoint.manifest if self.checkpoint else None
        roles = [blueprint.job.role_name(rank) for rank in range(blueprint.job.ranks)]
        header = _record.encode(blueprint.header())
        closed = _record.encode(earlier.ending) if earlier else b""
        beginnings = {  # For a new file, and for one that goes on.
            _trace.FILE_NAME: (_trace.opening(roles), _trace.naming(roles)),
            _record.FILE_NAME: (header, closed + header),
            metrics.FILE_NAME: (metrics.HEADING.encode(), b""),
        }
        with _writable(self.path):
            for name in (SUMMARY, REPORT, WEIGHTS):
                (self.path / name).unlink(missing_ok=True)
            self.tidy()
            self._shelf.rewind(earlier.step if earlier else 0)
            _files.replace(self.path / job_file.FILE_NAME, _tables.dumps(blueprint.job).encode())
            for name, (new, continued) in beginnings.items():
                with (self.path / name).open("ab") as file:
                    length = earlier.lengths[name] if earlier else 0
                    if earlier and not earlier.finds_unchanged(self.path / name):
                        warn(f"{self.path / name} is missing or cut, so it begins anew from here")
                        length = 0
                    file.truncate(length)
                    file.write(continued if length else new)

    def tidy(self) -> None:
        """Removes what a run was writing when it was killed."""
        self._shelf.discard_draft()
        _files.discard_drafts(self.path)

    def tidy_if_free(self) -> None:
        record = self.path / _record.FILE_NAME
        with suppress(OSError), record.open("r+b") as file:
            if _files.lock(file):
                self.tidy()

    @contextmanager
    def desk(
        self,
        blueprint: Blueprint,
        show: Callable[[Progress], None],
        threads: int,
        simulated: bool = False,
    ) -> Iterator[Desk]:
        """With the files that grow during the run."""
        shelf = self._shelf if blueprint.model.computes else None
        timings = ["simulated"] * simulated + ["emulated"] * blueprint.job.emulated + ["measured"]
        timings += [self.checkpoint.manifest.timing] if self.checkpoint else []
        timing = max(timings, key=["measured", "emulated", "simulated"].index)
        with (
            self._on_disk(),
            (self.path / _trace.FILE_NAME).open("ab") as trace,
            (self.path / _record.FILE_NAME).open("ab") as record,
            (self.path / metrics.FILE_NAME).open("a", encoding="utf-8") as rows,
        ):
            try:
                yield Desk(
                    Files(trace, record, rows), show, shelf, self.checkpoint, threads, timing
                )
            finally:
                trace.write(_trace.CLOSING)

    @contextmanager
    def _on_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _DISK_FAULTS:
                raise
            raise HetpsError(
                f"cannot write to {error.filename or self.path}: {error.strerror}. Its checkpoints "
                "are untouched; make room, and go on with --resume."
            ) from None

    def finish(
        self, blueprint: Blueprint, outcome: Outcome, simulated: bool = False
    ) -> dict[str, Any]:
        """Writes the weights, and last the summary, which marks the run as ended."""
        with self._on_disk():
            if outcome.reason != "diverged" and blueprint.model.computes:
                with _files.drafting(self.path / WEIGHTS) as draft:
                    outcome.ending.weights_sha256 = save_tensors(draft, outcome.weights)
            with (self.path / _record.FILE_NAME).open("ab") as record:
                record.write(_record.encode(outcome.ending))
            if outcome.reason == "diverged":
                raise HetpsError(summaries.explain_divergence(self.path, blueprint, outcome))
            summary = summaries.summarise(blueprint, outcome, simulated)
            _files.replace(self.path / SUMMARY, json.dumps(summary, indent=2).encode() + b"\n")
        return summary

    def write_report(self, blueprint: Blueprint, summary: dict[str, Any]) -> None:
        from hetps._report.page import render  # Matplotlib is slow to import.

        with self._on_disk():
            _files.replace(self.path / REPORT, render(self.path, blueprint.job, summary).encode())
