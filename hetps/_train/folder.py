"""A run's folder: creating or resuming it, locking it, and writing the files that end a run."""

import errno
import itertools
import json
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from hetps._core import durable
from hetps._core.errors import HetpsError, InputError, warn
from hetps._data.dataset import Dataset
from hetps._formats import toml, trace
from hetps._formats.job import Job
from hetps._formats.roles import role_names
from hetps._formats.tensorfile import save_tensors
from hetps._sync import record
from hetps._train import data_checks, job_file, metrics, streams
from hetps._train import summary as summaries
from hetps._train.checkpoint.store import WEIGHTS, Checkpoint, CheckpointStore
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.run_io import Outcome, RunFiles, RunIO, Show

SUMMARY = "summary.json"
REPORT = "report.html"
ORIGIN = "origin.json"
MODEL = "model"
RUNS = Path("runs")

Render = Callable[[Path, Job, dict[str, Any]], str]
"""From a run's folder, job and summary to its report."""

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EIO)
_LOCK_SECONDS = 3  # For the ranks of a job that has just been killed to be gone.


def numbered(stem: str, number: int) -> Path:
    return RUNS / (stem if number == 1 else f"{stem}-{number}")


def default_name(stem: str, after: int = 0) -> Path:
    """runs/STEM, or runs/STEM-2 and so on if that is taken."""
    folders = (numbered(stem, number) for number in itertools.count(after + 1))
    return next(folder for folder in folders if not folder.exists())


def located(path: Path) -> str:
    """A path with its host, for a message. Hosts need not see the same files at the same path."""
    return f"{path.absolute()} on host {socket.gethostname()}"


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        more = ", go on with --resume" * (folder / job_file.FILE_NAME).exists()
        raise InputError(f"{folder} already exists; name another folder{more}, or remove that one.")


def claim(folder: Path, name: str, content: bytes, changes: durable.Rollback | None = None) -> None:
    """Makes the folder with its first file. Of two runs that try at once, one is refused."""
    changes = changes or durable.Rollback()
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
    """The run's summary, if the run has ended in order."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None
    return summary if isinstance(summary, dict) and "stopped" in summary else None


class RunFolder(ExitStack):
    """The folder that a run writes, as a context manager.

    Call `inspect` to find the checkpoint to resume from, `start` to set the files up, `run_io`
    while training, and then `finish`. Nothing in the folder changes before `start`. It stays locked
    against other runs until the context is left.
    """

    def __init__(
        self,
        path: Path,
        resume: bool = False,
        origin: bytes | None = None,
        render: Render | None = None,
    ) -> None:
        """`origin` is the contents of origin.json, and `render` makes report.html."""
        super().__init__()
        self._render = render
        self._origin, self._record = origin, path / record.FILE_NAME
        self.path, self._resume, self._store = path, resume, CheckpointStore(path)
        self._locked, self._lock = False, ExitStack()
        self.enter_context(self._lock)
        self._changes = self.enter_context(closing(durable.Rollback()))
        self.checkpoint: Checkpoint | None = None
        """The checkpoint to resume from."""

    def inspect(self) -> Checkpoint | None:
        """Finds the checkpoint to resume from, if any. Refuses a folder that is in other use."""
        has_job = (self.path / job_file.FILE_NAME).exists()
        began = self._record.is_file() and (has_job or not self._record.stat().st_size)
        if self._resume and (began or self._store.has_any()):
            if self._store.folder.is_symlink() and not self._store.folder.exists():
                raise InputError(
                    f"{located(self._store.folder)} is a link to {self._store.folder.readlink()}, "
                    "which is not there. Start rank 0 on a host that sees it."
                )
            self._take_lock()
            self.checkpoint = self._store.latest()
        else:
            check_unused(self.path)
        return self.checkpoint

    def _take_lock(self) -> None:
        with _writable(self.path):
            file = self._lock.enter_context(self._record.open("ab"))
        deadline = time.monotonic() + _LOCK_SECONDS
        while not durable.lock(file):
            if time.monotonic() > deadline:
                raise InputError(
                    f"another run is writing into {self.path}; wait for it, or name another folder."
                )
            time.sleep(0.05)
        self._locked = True

    def finished(self, plan: ExecutionPlan) -> dict[str, Any] | None:
        """The summary, if this very job has run to its end here."""
        if not self._locked or not (summary := read_summary(self.path)):
            return None
        same = job_file.load(self.path / job_file.FILE_NAME) == plan.job
        whole = (self.path / WEIGHTS).exists() or not plan.model.saved_shapes()
        if same and whole and summary["stopped"] != "interrupted":
            return summary
        if not self.checkpoint:
            raise InputError(
                f"{located(self.path)} holds a run that has ended, and no checkpoint. Name another "
                f"folder; to go on from its weights there, set model.init to its {WEIGHTS}."
            )
        return None

    def start(self, plan: ExecutionPlan) -> None:
        """Creates the files, or cuts them back to the checkpoint. A crash does no harm."""
        if not self._locked:
            claim(self.path, record.FILE_NAME, b"", self._changes)
            self._take_lock()
        if self._resume and not self.checkpoint:
            warn(
                f"{located(self.path)} has no checkpoint, so training starts from the beginning. "
                "If the run was saved elsewhere, stop this one, and name that folder on a host "
                "that sees it"
            )
        earlier = self.checkpoint.manifest if self.checkpoint else None
        roles = role_names(plan.job)
        header = record.encode(plan.header())
        closed = record.encode(earlier.ending) if earlier else b""
        beginnings = {  # For a new file, and for one that goes on.
            trace.FILE_NAME: (trace.opening(roles), trace.naming(roles)),
            record.FILE_NAME: (header, closed + header),
            metrics.FILE_NAME: (metrics.HEADING.encode(), b""),
        }
        with _writable(self.path):
            self.tidy()
            for name in (SUMMARY, REPORT, WEIGHTS):
                self._changes.remove(self.path / name)
            self._store.rewind(earlier.step if earlier else 0)
            if self._origin:
                self._changes.replace(self.path / ORIGIN, self._origin)
            self._changes.replace(self.path / job_file.FILE_NAME, toml.dumps(plan.job).encode())
            for name, (new, continued) in beginnings.items():
                path, length = self.path / name, earlier.lengths[name] if earlier else 0
                if earlier and not (path.exists() and earlier.finds_unchanged(path)):
                    warn(f"{path} is missing or cut, so it begins anew from here")
                    length = 0
                self._changes.replace_end(path, length, continued if length else new)

    def tidy(self) -> None:
        """Removes what a run was writing when it was killed."""
        self._store.discard_draft()
        durable.discard_drafts(self.path)

    def is_locked(self) -> bool:
        """Whether a run is writing here."""
        with suppress(OSError), self._record.open("r+b") as file:
            return not durable.lock(file)
        return False

    def summary_stamp(self) -> int | None:
        """Changes whenever a run ends here."""
        with suppress(OSError):
            return (self.path / SUMMARY).stat().st_mtime_ns
        return None

    def tidy_if_free(self) -> None:
        with suppress(OSError), self._record.open("r+b") as file:
            if durable.lock(file):
                self.tidy()

    @contextmanager
    def run_io(
        self, plan: ExecutionPlan, show: Show, threads: int, simulated: bool = False
    ) -> Iterator[RunIO]:
        """Opens the files that grow during the run, and yields them for the coordinator."""
        store = self._store if plan.model.saved_shapes() else None
        timings = ["simulated"] * simulated + ["emulated"] * plan.job.emulated + ["measured"]
        timings += [self.checkpoint.manifest.timing] if self.checkpoint else []
        timing = max(timings, key=["measured", "emulated", "simulated"].index)
        with (
            self._on_disk(),
            self._undone_by_bad_input(),
            (self.path / trace.FILE_NAME).open("ab") as spans,
            self._record.open("ab") as entries,
            (self.path / metrics.FILE_NAME).open("a", encoding="utf-8") as rows,
            streams.listeners(plan.job.train, self.path, min(plan.attempt.start) + 1) as listeners,
        ):
            try:
                files = RunFiles(spans, entries, rows)
                yield RunIO(files, show, store, self.checkpoint, threads, timing, listeners)
            finally:
                spans.write(trace.CLOSING)

    @contextmanager
    def _undone_by_bad_input(self) -> Iterator[None]:
        """Unless a checkpoint has been made, the folder is then left as `start` found it."""
        checkpoints = {*self._store.folder.glob("*")}
        try:
            yield
        except InputError:
            if checkpoints == {*self._store.folder.glob("*")}:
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

    def finish(self, plan: ExecutionPlan, outcome: Outcome, dataset: Dataset) -> dict[str, Any]:
        """Writes the weights, and last the summary, which marks the run as ended."""
        with self._on_disk():
            if outcome.reason != "diverged" and (weights := plan.model.for_saving(outcome.weights)):
                with durable.drafting(self.path / WEIGHTS) as draft:
                    outcome.ending.weights_sha256 = save_tensors(draft, weights)
                self._export(plan, outcome, dataset)
            with self._record.open("ab") as entries:
                entries.write(record.encode(outcome.ending))
            if outcome.reason == "diverged":
                reason = summaries.explain_divergence(self.path, plan, outcome, dataset.train)
                raise HetpsError(reason)
            summary = summaries.summarise(plan, outcome)
            durable.replace(self.path / SUMMARY, json.dumps(summary, indent=2).encode() + b"\n")
        if dataset.test and summary.get("test_loss", 0) is None:
            cause = data_checks.bad_test_sample(dataset.test, max(plan.attempt.batch_sizes))
            warn(f"the test loss is {summaries.DIVERGED}" + f"; {cause}" * bool(cause))
        return summary

    def _export(self, plan: ExecutionPlan, outcome: Outcome, dataset: Dataset) -> None:
        """Writes a Hugging Face model's own folder, which gets its name once it is whole."""
        shutil.rmtree(draft := self.path / f"{MODEL}.partial", ignore_errors=True)
        if plan.model.export(outcome.weights, dataset.classes, draft):
            if dataset.text:
                dataset.text.tokenizer.save_pretrained(draft)
            for path in draft.iterdir():
                durable.sync(path)
            shutil.rmtree(self.path / MODEL, ignore_errors=True)
            draft.rename(self.path / MODEL)

    def write_report(self, plan: ExecutionPlan, summary: dict[str, Any]) -> None:
        with self._on_disk():
            if self._render:
                page = self._render(self.path, plan.job, summary)
                durable.replace(self.path / REPORT, page.encode())
