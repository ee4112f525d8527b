"""Writes up how a run ended: the contents of summary.json, or why the run diverged."""

import json
import statistics
from pathlib import Path
from typing import Any

from hetps._core.version import __version__
from hetps._data.dataset import DataSplit
from hetps._formats import trace
from hetps._sync import record
from hetps._sync.staleness import lacking
from hetps._train.data_checks import bad_sample
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.run_io import Outcome

FORMAT = 1
DIVERGED = "NaN or infinite"


def summarise(plan: ExecutionPlan, outcome: Outcome) -> dict[str, Any]:
    """The contents of summary.json."""
    job, rule, score, after = plan.job, plan.rule, outcome.score, plan.attempt.after
    stages = outcome.usage[: len(plan.layout.stages)]
    waits = (each.seconds.get(trace.WAIT_FOR_WEIGHTS, 0) for each in stages)
    firsts = [each for each, role in zip(stages, plan.layout.stages, strict=True) if role.first]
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
        "versions_held": [each.versions for each in stages],
        "activations_held": [each.activations for each in stages],
        "utilisation": [round(share, 4) for share in outcome.utilisation],
        "seconds_waiting": statistics.fmean(waits),
        "bytes_pushed": sum(each.pushed for each in stages),
        "bytes_pulled": sum(each.pulled for each in stages),
        "memory_predicted": plan.memory,
    }
    optional = {
        "memory_measured": [u.memory for u in outcome.usage if u.memory is not None] or None,
        "overflows": [each.overflows for each in firsts] if job.model.dtype == "float16" else None,
        "predicted_samples_per_second": job.plan.samples_per_second,
        "test_loss": score and score.loss,
        "test_accuracy": score and score.accuracy,
        "test_metrics": (score and score.metrics) or None,
        "seconds_to_target": outcome.seconds_to_target,
        "checkpoint": outcome.checkpoint,
        "resumed_from": after and after.step,
    }
    summary |= {key: value for key, value in optional.items() if value is not None}
    # JSON has neither NaN nor infinity, so they become null.
    valid: dict[str, Any] = json.loads(json.dumps(summary), parse_constant=lambda name: None)
    return valid


def explain_divergence(folder: Path, plan: ExecutionPlan, outcome: Outcome, data: DataSplit) -> str:
    """The error message for a run whose loss or weights are no longer finite."""
    what = f"the last updates made the weights {DIVERGED}"
    if loss := outcome.first_bad_loss:
        uses = (entry for entry in record.read(folder) if isinstance(entry, record.Use))
        bad = (use for use in uses if (use.worker, use.minibatch) == (loss.worker, loss.minibatch))
        lags = [lacking(use.minibatch, use.worker, use.sees) for use in bad]
        own, others = map(max, zip(*lags, strict=True))
        what = (
            f"the loss became {DIVERGED} in minibatch {loss.minibatch} of worker "
            f"{loss.worker}, at local staleness {own} and global staleness {others}"
        )
        rows = plan.attempt.sampler.rows(loss.worker, loss.minibatch)
        if sample := bad_sample(data, rows, loss.minibatch):
            what += f". Look at its data first ({sample})"
    remedies = "Lower the learning rate, or add a warm-up"
    if not plan.job.optimizer.torch:
        remedies = f"Lower optimizer.lr (now {plan.job.optimizer.lr:g}) or add warmup_steps"
    if plan.rule.global_threshold != 0:
        remedies += "; stale updates also overshoot, so lower the momentum, D or Nm"
    kept = "No weights were saved"
    if outcome.checkpoint is not None:
        kept = f"--resume goes on from the checkpoint at step {outcome.checkpoint}"
    return f"{what}. {remedies}. {kept}; the losses are in {folder}."
