"""Ways to run a pipeline: the schedule, Nm, micro-batches and recomputation."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import product
from typing import NamedTuple

from msgspec.structs import replace

from hetps._core.errors import InputError
from hetps._formats.job import Job
from hetps._pipeline import registry
from hetps._pipeline.registry import BASELINE
from hetps._pipeline.schedule import Pipeline

_MOST_MICROBATCHES = 128


class PipelineSettings(NamedTuple):
    """The keys of a job's [pipeline] and [memory] tables that the planner chooses."""

    schedule: str
    Nm: int
    microbatches: int
    recompute: bool = False

    def apply(self, job: Job) -> Job:
        keys = {"schedule": self.schedule, "Nm": self.Nm, "microbatches": self.microbatches}
        memory = replace(job.memory, recompute=self.recompute or None)
        return replace(job, pipeline=replace(job.pipeline, **keys), memory=memory)

    def __str__(self) -> str:
        cuts = pipeline_named(self.schedule).traits.cuts_minibatch
        setting = f"microbatches = {self.microbatches}" if cuts else f"Nm = {self.Nm}"
        return f"{self.schedule}, {setting}" + ", recompute" * self.recompute


def pipeline_named(schedule: str) -> Pipeline:
    return Pipeline(registry.find(schedule))


def schedules_for(job: Job) -> list[str]:
    """The job's own schedule, and those that flush, so that a synchronous job stays one."""
    flushing = (name for name in registry.SCHEDULES if pipeline_named(name).flushes)
    return list(dict.fromkeys([job.pipeline.schedule or "", *flushing]))


def settings_to_try(
    job: Job, schedules: Sequence[str], depth: int, most_pieces: int
) -> Iterator[PipelineSettings]:
    """The settings for workers of up to `depth` stages, and up to `most_pieces` micro-batches."""
    wave, uncut = job.pipeline.Nm or 1, job.pipeline.microbatches or 1
    deep = {1, 2, 3, 4, depth, depth + 1, depth + depth // 2, 2 * depth, wave}
    for recompute, name in product((False, True)[: 1 + (depth > 1)], schedules):
        traits, flushes = (pipeline := pipeline_named(name)).traits, pipeline.flushes
        # On one stage, or with recomputation, no flushing schedule has anything on 1F1B.
        if flushes and name != BASELINE in schedules and not depth > 1 > recompute:
            continue
        counts = _counts(name, depth) if traits.cuts_minibatch else [uncut]
        counts = [n for n in counts if n <= most_pieces] or counts[:1]
        for Nm, pieces in product(sorted(deep) if traits.dynamic else [wave], counts):
            yield PipelineSettings(name, Nm, pieces, recompute)


@cache
def _counts(name: str, depth: int) -> list[int]:
    """The numbers of micro-batches to try, from the fewest that the schedule accepts."""
    counts = sorted({depth, *(1 << power for power in range(_MOST_MICROBATCHES.bit_length()))})
    while counts:
        with suppress(InputError):
            registry.check(name, Pipeline(registry.find(name), pieces=counts[0]), depth)
            break
        del counts[0]
    return counts


def probes(offered: Sequence[PipelineSettings], depth: int) -> list[PipelineSettings]:
    """A few settings that rate a grouping: two that fill the pipeline, and the leanest."""
    lean = [each for each in offered if each.schedule == BASELINE] or offered
    dynamic = [each for each in offered if pipeline_named(each.schedule).traits.dynamic]
    fixed = [each for each in offered if each not in dynamic]
    found = [
        min(dynamic, key=lambda each: abs(each.Nm - depth - 1), default=None),
        min(fixed, key=lambda each: abs(each.microbatches - 4 * depth + 3), default=None),
        max(lean, key=lambda each: (each.recompute, each.microbatches, -each.Nm)),
    ]
    return list(dict.fromkeys(filter(None, found)))
