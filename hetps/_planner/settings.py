"""Ways to run a pipeline: the schedule, Nm, micro-batches and recomputation."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hetps._formats.job import Job

FLUSHED = ("1f1b", "zero-bubble", "interleaved", "gpipe")
_MOST_MICROBATCHES = 128


class PipelineSettings(NamedTuple):
    schedule: str
    Nm: int
    microbatches: int
    recompute: bool = False

    def apply(self, job: Job) -> Job:
        keys = {"schedule": self.schedule, "Nm": self.Nm, "microbatches": self.microbatches}
        return replace(
            job,
            pipeline=replace(job.pipeline, **keys),
            memory=replace(job.memory, recompute=self.recompute or None),
        )

    def __str__(self) -> str:
        whole = self.schedule in ("hetpipe", "pipedream")
        setting = f"Nm = {self.Nm}" if whole else f"microbatches = {self.microbatches}"
        return f"{self.schedule}, {setting}" + ", recompute" * self.recompute


def schedules_for(job: Job) -> list[str]:
    """The job's own, and those without local staleness. So a synchronous job stays one."""
    return list(dict.fromkeys([job.pipeline.schedule or "", *FLUSHED]))


def all_settings(
    job: Job, schedules: Sequence[str], depth: int, most_pieces: int
) -> Iterator[PipelineSettings]:
    """For workers of at most `depth` stages, whose minibatches can be cut into `most_pieces`."""
    wave, uncut = job.pipeline.Nm or 1, job.pipeline.microbatches or 1
    counts = sorted({depth, *(1 << power for power in range(_MOST_MICROBATCHES.bit_length()))})
    for recompute in (False, True)[: 1 + (depth > 1)]:
        for schedule in schedules:
            if schedule == "hetpipe":
                in_flight = {1, 2, 3, 4, depth, depth + 1, depth + depth // 2, 2 * depth, wave}
                yield from (
                    PipelineSettings(schedule, Nm, uncut, recompute) for Nm in sorted(in_flight)
                )
            elif schedule == "pipedream":
                yield PipelineSettings(schedule, wave, uncut, recompute)
            # On one stage, or with recomputation, these have nothing on 1F1B.
            elif "1f1b" not in schedules or schedule not in FLUSHED[1:] or depth > 1 > recompute:
                least = depth if schedule == "2bw" else 1
                pieces = (n for n in counts if least <= n <= max(least, most_pieces))
                yield from (PipelineSettings(schedule, wave, n, recompute) for n in pieces)


def probes(all_all_settings: Sequence[PipelineSettings], depth: int) -> list[PipelineSettings]:
    """A few that show what a grouping is worth: two that fill the pipeline, and the leanest."""
    lean = [
        settings for settings in all_all_settings if settings.schedule == "1f1b"
    ] or all_all_settings
    whole = [settings for settings in all_all_settings if settings.schedule == "hetpipe"]
    cut = [settings for settings in all_all_settings if settings.schedule != "hetpipe"]
    found = [
        min(whole, key=lambda settings: abs(settings.Nm - depth - 1), default=None),
        min(cut, key=lambda settings: abs(settings.microbatches - 4 * depth + 3), default=None),
        max(lean, key=lambda settings: (settings.recompute, settings.microbatches, -settings.Nm)),
    ]
    return list(dict.fromkeys(filter(None, found)))
