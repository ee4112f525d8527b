"""Audits a folder: its record, and for a training run also its job, weights and arithmetic."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from hetps._audit.checks import Finding, check
from hetps._audit.history import History
from hetps._audit.replay import ImpossibleOrder, replay
from hetps._core import durable
from hetps._core.errors import InputError
from hetps._core.threads import limit_threads
from hetps._data.dataset import Dataset
from hetps._formats.tensorfile import TensorFile
from hetps._sync.strategy import strategy_of
from hetps._train import job_file
from hetps._train.checkpoint.store import WEIGHTS
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.prepare import prepare

# Of the largest weight in a parameter. On the machine of the run a replay gives the same bits.
_TOLERANCE = {"float32": 1e-5, "float64": 1e-9}


def audit(folder: Path, attempts: Sequence[History], with_replay: bool = False) -> list[Finding]:
    """Checks the record, that the folder's files belong to it, and if asked that it replays."""
    history = attempts[-1]
    trained = history.header.source == "train"
    if with_replay and not trained:
        raise InputError(
            "--replay needs a run of `hetps train`; only your own loop can recompute the updates "
            f"that it gave a {history.header.source}."
        )
    if with_replay and history.ending.timing_only:
        raise InputError("a timing-only run has no weights to replay; audit it without --replay.")
    if with_replay and attempts[0].header.start:
        raise InputError("the record lacks the run's beginning; audit it without --replay.")
    findings = check(attempts)
    if trained:
        findings.append(_belongs_together(folder, history))
    if with_replay and all(finding.passed for finding in findings):
        findings.append(_replays(folder, attempts))
    return findings


def _belongs_together(folder: Path, history: History) -> Finding:
    if not (folder / job_file.FILE_NAME).is_file():
        return Finding("files", "", [f"there is no {job_file.FILE_NAME}"])
    job, problems = job_file.load(folder / job_file.FILE_NAME), []
    header, (_, _, rule, grouping) = history.header, strategy_of(job)
    if (rule, len(job.workers), grouping) != (header.rule, header.workers, header.grouping):
        problems.append(f"the record has other bounds or workers than {job_file.FILE_NAME}")
    if history.ending.timing_only:
        return Finding("files", "the job and the record belong together", problems)
    if not (folder / WEIGHTS).is_file():
        problems.append(f"there is no {WEIGHTS}")
    elif durable.sha256(folder / WEIGHTS) != history.ending.weights_sha256:
        problems.append(f"{WEIGHTS} is not the file that the run wrote")
    return Finding("files", "the job, the record and the weights belong together", problems)


def _replays(folder: Path, attempts: Sequence[History]) -> Finding:
    @cache
    def prepared(stored: str | None) -> tuple[ExecutionPlan, Dataset]:
        job = job_file.loads(stored) if stored else job_file.load(folder / job_file.FILE_NAME)
        return prepare(job)

    full_state = after = None
    for history in attempts:
        plan, dataset = prepared(history.ending.job)
        samples, bucketed = plan.attempt.samples, history.header.bucketed
        plan = ExecutionPlan(plan.job, plan.model, samples, after=after, bucketed=bucketed)
        if plan.header() != history.header or max(history.totals) > plan.attempt.last:
            return Finding("replay", "", ["the job's model, cuts or length are not those recorded"])
        limit_threads(history.ending.threads)
        try:
            with np.errstate(all="ignore"):
                full_state = replay(plan, dataset.train, history, full_state)
        except ImpossibleOrder as error:
            return Finding("replay", "", [str(error)])
        after = plan.attempt.resume_point(history.totals)
    assert full_state
    saved = dict(TensorFile(folder / WEIGHTS))
    errors = {
        name: float(np.abs(saved[name] - value * 1.0).max() / (np.abs(saved[name]).max() or 1))
        for name, value in full_state.weights.items()
        if value.size
    }
    tolerance, worst = _TOLERANCE[plan.model.dtype.name], max(errors.values())
    problems = [
        f"{name} differs from the serial result by {error:.1e} of its largest value (if the data "
        "and the record are unchanged, replay on the run's own kind of CPU: rounding adds up)"
        for name, error in errors.items()
        if not error <= tolerance
    ]
    closeness = f"to {worst:.1e}" if worst else "bit for bit"
    claim = f"a serial rerun of the record gives the weights {closeness}"
    return Finding("replay", claim, problems)
