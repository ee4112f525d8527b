"""A run's folder."""

import hashlib
import itertools
import json
import shutil
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.numpy

from hetps import __version__, _record, _tables, _trace
from hetps._errors import HetpsError, InputError
from hetps._job import file as job_file
from hetps._runtime import metrics
from hetps._runtime.blueprint import Blueprint
from hetps._runtime.chief import Files, Outcome
from hetps._staleness import lacking

FORMAT = 1
WEIGHTS = "weights.safetensors"
SUMMARY = "summary.json"
REPORT = "report.html"
DIVERGED = "NaN or infinite"


def fresh_name(stem: str) -> Path:
    """runs/STEM, or runs/STEM-2 and so on if that is taken."""
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists; name another folder, or remove that one.")


def claim(folder: Path, name: str, content: bytes) -> None:
    """Makes the folder with its first file. Of two runs that try at once, one is refused."""
    try:
        check_unused(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("xb") as file:
            file.write(content)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}; name another.") from None


@contextmanager
def streams(folder: Path, blueprint: Blueprint) -> Iterator[Files]:
    """The files that grow during the run."""
    with (
        (folder / _trace.FILE_NAME).open("wb") as trace,
        (folder / _record.FILE_NAME).open("wb") as record,
        (folder / metrics.FILE_NAME).open("w", encoding="utf-8") as rows,
    ):
        roles = [blueprint.job.role_name(rank) for rank in range(blueprint.job.ranks)]
        trace.write(_trace.opening(roles))
        record.write(_record.encode(blueprint.header()))
        try:
            yield Files(trace, record, rows)
        finally:
            trace.write(_trace.CLOSING)


def start(folder: Path, blueprint: Blueprint) -> None:
    claim(folder, job_file.FILE_NAME, _tables.dumps(blueprint.job).encode())


def finish(
    folder: Path, blueprint: Blueprint, outcome: Outcome, threads: int, simulated: bool = False
) -> dict[str, Any]:
    """Writes the weights and the summary, and returns the summary."""
    checksum, timing_only = None, not blueprint.model.computes
    if outcome.reason != "diverged" and not timing_only:
        safetensors.numpy.save_file(outcome.weights, folder / WEIGHTS)
        shutil.copymode(folder / _record.FILE_NAME, folder / WEIGHTS)  # It was the owner's alone.
        checksum = weights_sha256(folder)
    with (folder / _record.FILE_NAME).open("ab") as record:
        ending = _record.Ending(outcome.minibatches, checksum, threads, outcome.drains, timing_only)
        record.write(_record.encode(ending))
    if outcome.reason == "diverged":
        raise HetpsError(_explain_divergence(folder, blueprint, outcome))

    job, rule = blueprint.job, blueprint.rule
    summary = {
        "format": FORMAT,
        "hetps": __version__,
        "ranks": job.ranks,
        "samples": outcome.samples,
        "seconds": outcome.seconds,
        "samples_per_second": outcome.samples / outcome.seconds,
        "timing": "simulated" if simulated else "emulated" if job.emulated else "measured",
        "minibatches": outcome.minibatches,
        "stopped": outcome.reason,
        "local_staleness_bound": rule.local_threshold,
        "global_staleness_bound": rule.global_threshold,
        "versions_held": [held.versions for held in outcome.held],
        "activations_held": [held.activations for held in outcome.held],
        "utilisation": [round(share, 4) for share in outcome.utilisation],
        "seconds_waiting": statistics.fmean(
            spent.get(_trace.WAIT_FOR_WEIGHTS, 0) for spent in outcome.spent[: len(outcome.held)]
        ),
    }
    summary["memory_predicted"] = blueprint.memory
    if not simulated:
        summary["memory_measured"] = outcome.memory
    if job.model.dtype == "float16":
        firsts = zip(outcome.held, blueprint.stages, strict=True)
        summary["overflows"] = [held.overflows for held, role in firsts if role.first]
    if job.plan.samples_per_second:
        summary["predicted_samples_per_second"] = job.plan.samples_per_second
    if outcome.score:
        summary["test_loss"] = outcome.score.loss
        if outcome.score.accuracy is not None:
            summary["test_accuracy"] = outcome.score.accuracy
    if outcome.seconds_to_target is not None:
        summary["seconds_to_target"] = outcome.seconds_to_target
    (folder / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n")
    return summary


def write_report(folder: Path, blueprint: Blueprint, summary: dict[str, Any]) -> None:
    from hetps._report.page import render  # Matplotlib is slow to import.

    (folder / REPORT).write_text(render(folder, blueprint.job, summary), encoding="utf-8")


def weights_sha256(folder: Path) -> str:
    with (folder / WEIGHTS).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _explain_divergence(folder: Path, blueprint: Blueprint, outcome: Outcome) -> str:
    what = f"the last updates made the weights {DIVERGED}"
    if loss := outcome.first_bad_loss:
        lags = [
            lacking(entry.minibatch, entry.worker, entry.sees)
            for entry in _record.read(folder)
            if isinstance(entry, _record.Use)
            and (entry.worker, entry.minibatch) == (loss.worker, loss.minibatch)
        ]
        own, others = map(max, zip(*lags, strict=True))
        what = (
            f"the loss became {DIVERGED} in minibatch {loss.minibatch} of worker "
            f"{loss.worker}, at local staleness {own} and global staleness {others}"
        )
    remedies = f"Lower optimizer.lr (now {blueprint.job.optimizer.lr:g}) or add warmup_steps"
    if blueprint.rule.global_threshold != 0:
        remedies += "; stale updates also overshoot, so lower the momentum, D or Nm"
    return f"{what}. {remedies}. No weights were saved; the losses are in {folder}."
