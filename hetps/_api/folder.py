"""A run's folder: claiming it, taking it up again, and the files that end a run."""

import errno
import itertools
import json
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from hetps import _files, _record, _tables, _trace
from hetps._api import data_checks
from hetps._api import summary as summaries
from hetps._data.feed import Dataset
from hetps._errors import HetpsError, InputError, warn
from hetps._job import file as job_file
from hetps._job.roles import role_names
from hetps._runtime import metrics
from hetps._runtime.blueprint import Blueprint
from hetps._runtime.checkpoints import WEIGHTS, Checkpoint, Shelf
from hetps._runtime.desk import Desk, Files, Outcome, Progress
from hetps._tensorfile import save_tensors

SUMMARY = "summary.json"
REPORT = "report.html"
ORIGIN = "origin.json"
RUNS = Path("runs")

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EIO)
_LOCK_SECONDS = 3  # For the ranks of a job that has just been killed to be gone.


def numbered(stem: str, number: int) -> Path:
    return RUNS / (stem if number == 1 else f"{stem}-{number}")


def default_name(stem: str, after: int = 0) -> Path:
    """runs/STEM, or runs/STEM-2 and so on if that is taken."""
    folders = (numbered(stem, number) for number in itertools.count(after + 1))
    return next(folder for folder in folders if not folder.exists())


def located(path: Path) -> str:
    """Hosts need not see the same files at the same path."""
    return f"{path.absolute()} on host {socket.gethostname()}"


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        more = ", go on with --resume" * (folder / job_file.FILE_NAME).exists()
        raise InputError(f"{folder} already exists; name another folder{more}, or remove that one.")


def claim(folder: Path, name: str, content: bytes, changes: _files.Rollback | None = None) -> None:
    """Makes the folder with its first file. Of two runs that try at once, one is refused."""
    changes = changes or _files.Rollback()
    with _writable(folder):
        check_unused(folder)
        changes.make_folder(folder)
        changes.create(folder / name, content)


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

    def __init__(self, path: Path, resume: bool = False, origin: bytes | None = None) -> None:
        """`origin` is the file that says which job file the run is of."""
        super().__init__()
        self._origin = origin
        self.path, self._resume, self._shelf = path, resume, Shelf(path)
        self._held, self._lock = False, ExitStack()
        self.enter_context(self._lock)
        self._changes = self.enter_context(closing(_files.Rollback()))
        self.checkpoint: Checkpoint | None = None
        """The one to go on from."""

    def inspect(self) -> Checkpoint | None:
        record = self.path / _record.FILE_NAME
        began = record.is_file() and (
            (self.path / job_file.FILE_NAME).exists() or not record.stat().st_size
        )
        if self._resume and (began or self._shelf.has_any()):
            if self._shelf.folder.is_symlink() and not self._shelf.folder.exists():
                raise InputError(
                    f"{located(self._shelf.folder)} is a link to {self._shelf.folder.readlink()}, "
                    "which is not there. Start rank 0 on a host that sees it."
                )
            self._hold()
            self.checkpoint = self._shelf.latest()
        else:
            check_unused(self.path)
        return self.checkpoint

    def _hold(self) -> None:
        with _writable(self.path):
            record = self._lock.enter_context((self.path / _record.FILE_NAME).open("ab"))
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
                f"{located(self.path)} holds a run that has ended, and no checkpoint. Name another "
                f"folder; to go on from its weights there, set model.init to its {WEIGHTS}."
            )
        return None

    def start(self, blueprint: Blueprint) -> None:
        """Cuts the files back to the checkpoint. If that is cut off, it can be done again."""
        if not self._held:
            claim(self.path, _record.FILE_NAME, b"", self._changes)
            self._hold()
        if self._resume and not self.checkpoint:
            warn(
                f"{located(self.path)} has no checkpoint, so training starts from the beginning. "
                "If the run was saved elsewhere, stop this one, and name that folder on a host "
                "that sees it"
            )
        earlier = self.checkpoint.manifest if self.checkpoint else None
        roles = role_names(blueprint.job)
        header = _record.encode(blueprint.header())
        closed = _record.encode(earlier.ending) if earlier else b""
        beginnings = {  # For a new file, and for one that goes on.
            _trace.FILE_NAME: (_trace.opening(roles), _trace.naming(roles)),
            _record.FILE_NAME: (header, closed + header),
            metrics.FILE_NAME: (metrics.HEADING.encode(), b""),
        }
        with _writable(self.path):
            self.tidy()
            for name in (SUMMARY, REPORT, WEIGHTS):
                self._changes.remove(self.path / name)
            self._shelf.rewind(earlier.step if earlier else 0)
            if self._origin:
                self._changes.replace(self.path / ORIGIN, self._origin)
            self._changes.replace(
                self.path / job_file.FILE_NAME, _tables.dumps(blueprint.job).encode()
            )
            for name, (new, continued) in beginnings.items():
                path, length = self.path / name, earlier.lengths[name] if earlier else 0
                if earlier and not (path.exists() and earlier.finds_unchanged(path)):
                    warn(f"{path} is missing or cut, so it begins anew from here")
                    length = 0
                self._changes.replace_end(path, length, continued if length else new)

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
            self._undone_by_bad_input(),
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
    def _undone_by_bad_input(self) -> Iterator[None]:
        """Unless a checkpoint has been made, the folder is then left as `start` found it."""
        checkpoints = {*self._shelf.folder.glob("*")}
        try:
            yield
        except InputError:
            if checkpoints == {*self._shelf.folder.glob("*")}:
                self._lock.close()  # NFS cannot remove a folder that has an open file.
                self._changes.undo()
            raise
        finally:
            self._changes.close()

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
        self, blueprint: Blueprint, outcome: Outcome, dataset: Dataset, simulated: bool = False
    ) -> dict[str, Any]:
        """Writes the weights, and last the summary, which marks the run as ended."""
        with self._on_disk():
            if outcome.reason != "diverged" and blueprint.model.computes:
                with _files.drafting(self.path / WEIGHTS) as draft:
                    outcome.ending.weights_sha256 = save_tensors(draft, outcome.weights)
            with (self.path / _record.FILE_NAME).open("ab") as record:
                record.write(_record.encode(outcome.ending))
            if outcome.reason == "diverged":
                raise HetpsError(
                    summaries.explain_divergence(self.path, blueprint, outcome, dataset.train)
                )
            summary = summaries.summarise(blueprint, outcome, simulated)
            _files.replace(self.path / SUMMARY, json.dumps(summary, indent=2).encode() + b"\n")
        if dataset.test and summary.get("test_loss", 0) is None:
            cause = data_checks.bad_test_sample(blueprint, dataset.test)
            warn(f"the test loss is {summaries.DIVERGED}" + f"; {cause}" * bool(cause))
        return summary

    def write_report(self, blueprint: Blueprint, summary: dict[str, Any]) -> None:
        from hetps._report.page import render  # Matplotlib is slow to import.

        with self._on_disk():
            _files.replace(self.path / REPORT, render(self.path, blueprint.job, summary).encode())
