"""A job's schedule and sync mode as objects, and the staleness rule that the two make."""

from dataclasses import replace
from typing import NamedTuple

from hetps._formats.job import Job
from hetps._pipeline import registry
from hetps._pipeline.schedule import Pipeline
from hetps._sync.mixing import GroupSettings
from hetps._sync.modes import MODES
from hetps._sync.modes.base import SyncMode
from hetps._sync.staleness import Staleness


class Strategy(NamedTuple):
    """A job's pipeline schedule and sync mode. Other code asks these, not the job's names."""

    pipeline: Pipeline
    mode: SyncMode
    rule: Staleness
    """The staleness rule, with the longest delay of any stage."""
    grouping: GroupSettings | None


def pipeline_of(job: Job) -> Pipeline:
    keys = job.pipeline
    schedule = registry.find(keys.schedule or "")
    return Pipeline(schedule, keys.Nm or 1, keys.microbatches or 1, keys.chunks)


def strategy_of(job: Job) -> Strategy:
    """The strategy of a job whose defaults have been filled in."""
    pipeline, mode = pipeline_of(job), MODES[job.sync.mode or ""]
    delay = max(max(pipeline.delays(stages)) for stages in {each.stages for each in job.worker})
    rule = mode.rule(job.sync, job.pipeline.Nm or 1, delay)
    rule = replace(rule, exact=job.sync.deterministic, stashed=pipeline.stashes)
    grouping = mode.grouping(job.sync, sum(each.count for each in job.worker))
    return Strategy(pipeline, mode, rule, grouping)
