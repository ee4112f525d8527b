"""What a run came to: its summary, or why it has none."""

import json
import statistics
from pathlib import Path
from typing import Any

from hetps._core.version import __version__
from hetps._data.dataset import DataSplit
from hetps._formats import trace
from hetps._sync import record
from hetps._sync.staleness import lacking
from hetps._train.data_checks import bad_training_sample
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.run_io import Outcome

FORMAT = 1
DIVERGED = "NaN or infinite"


def summarise(plan: ExecutionPlan, outcome: Outcome) -> dict[str, Any]:
    job, rule = plan.job, plan.rule
    summary = {
        "format": FORMAT,
        "hetps": __version__,
        "ranks": job.ranks,
        "samples": outcome.samples,
        "seconds": outcome.seconds,
        "samples_per_second": outcome.samples / outcome.seconds,
        "timing": outcome.timing,
        "minibatches": outcome.ending.minibatches,
        "stopped": outcome.reason,
        "local_staleness_bound": rule.local_threshold,
        "global_staleness_bound": rule.global_threshold,
        "versions_held": [held.versions for held in outcome.held],
        "activations_held": [held.activations for held in outcome.held],
        "utilisation": [round(share, 4) for share in outcome.utilisation],
        "seconds_waiting": statistics.fmean(
            spent.get(trace.WAIT_FOR_WEIGHTS, 0) for spent in outcome.spent[: len(outcome.held)]
        ),
    }
    summary["memory_predicted"] = plan.memory
    if outcome.memory:
        summary["memory_measured"] = outcome.memory
    if job.model.dtype == "float16":
        firsts = zip(outcome.held, plan.layout.stages, strict=True)
        summary["overflows"] = [held.overflows for held, role in firsts if role.first]
    if job.plan.samples_per_second:
        summary["predicted_samples_per_second"] = job.plan.samples_per_second
    if outcome.score:
        summary["test_loss"] = outcome.score.loss
        if outcome.score.accuracy is not None:
            summary["test_accuracy"] = outcome.score.accuracy
    if outcome.seconds_to_target is not None:
        summary["seconds_to_target"] = outcome.seconds_to_target
    if outcome.checkpoint is not None:
        summary["checkpoint"] = outcome.checkpoint
    if plan.attempt.after:
        summary["resumed_from"] = plan.attempt.after.step
    # JSON has neither NaN nor infinity, so they become null.
    valid: dict[str, Any] = json.loads(json.dumps(summary), parse_constant=lambda name: None)
    return valid


def explain_divergence(folder: Path, plan: ExecutionPlan, outcome: Outcome, data: DataSplit) -> str:
    what = f"the last updates made the weights {DIVERGED}"
    if loss := outcome.first_bad_loss:
        lags = [
            lacking(entry.minibatch, entry.worker, entry.sees)
            for entry in record.read(folder)
            if isinstance(entry, record.Use)
            and (entry.worker, entry.minibatch) == (loss.worker, loss.minibatch)
        ]
        own, others = map(max, zip(*lags, strict=True))
        what = (
            f"the loss became {DIVERGED} in minibatch {loss.minibatch} of worker "
            f"{loss.worker}, at local staleness {own} and global staleness {others}"
        )
        if sample := bad_training_sample(plan, data, loss.worker, loss.minibatch):
            what += f". Look at its data first ({sample})"
    remedies = f"Lower optimizer.lr (now {plan.job.optimizer.lr:g}) or add warmup_steps"
    if plan.rule.global_threshold != 0:
        remedies += "; stale updates also overshoot, so lower the momentum, D or Nm"
    kept = "No weights were saved"
    if outcome.checkpoint is not None:
        kept = f"--resume goes on from the checkpoint at step {outcome.checkpoint}"
    return f"{what}. {remedies}. {kept}; the losses are in {folder}."
