"""Describes a job and its result in words, for `train`, `plan` and `sweep`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from hetps._core.errors import count, listed
from hetps._core.units import Bytes
from hetps._formats.roles import role_names
from hetps._pipeline.timetable import draw
from hetps._sync.staleness import Staleness
from hetps._train.plan.execution import ExecutionPlan

_MOST_DRAWN, _MOST_SHOWN = 2048, 8


def overview(plan: ExecutionPlan) -> Iterator[str]:
    """The lines that a run prints as it starts: its ranks, settings, staleness and memory."""
    job, rule = plan.job, plan.rule
    stages = sorted({worker.stages for worker in plan.layout.workers})
    depth = count(stages[0], "stage") if len(stages) == 1 else f"{stages[0]} to {stages[-1]} stages"
    joined = f"groups of {job.sync.group_size}" if plan.strategy.grouping else "all-reduce"
    joined = count(len(plan.layout.servers), "server") if plan.layout.servers else joined
    yield (
        f"{count(job.ranks, 'rank')}: {count(len(plan.layout.workers), 'worker')} of {depth}, "
        f"joined by {joined}; {count(plan.attempt.last, 'minibatch')} each"
    )
    settings = [f"mode {job.sync.mode}", f"schedule {job.pipeline.schedule}"]
    if "Nm" in plan.strategy.mode.settings or plan.strategy.pipeline.traits.dynamic:
        settings.append(f"Nm = {job.pipeline.Nm}")
    if "wave" in plan.strategy.mode.settings and (job.sync.wave or rule.outer):
        settings.append(f"wave = {rule.wave}")
    if "D" in plan.strategy.mode.settings:
        settings.append(f"D {'up to' if job.sync.policy else '='} {job.sync.D}")
    settings += ["deterministic"] * rule.exact + ["emulated device speeds"] * job.emulated
    settings += [job.model.dtype] * bool(job.model.half_dtype)
    settings += [f"compress = {job.sync.compress}"] * (job.sync.compress != "none")
    yield ", ".join(settings)
    yield staleness(rule)
    if after := plan.attempt.after:
        afresh = ", with the samples that are left dealt anew" * (not plan.attempt.same_workers)
        yield f"resuming from the checkpoint at step {after.step:,}{afresh}"
    for rank, role in enumerate(plan.layout.stages[:_MOST_SHOWN] if job.memory.saves else ()):
        segments = [segment for each in plan.memory_plans(role) for segment in each.segments]
        redone = [len(segment.layers) for segment in segments if segment.recompute]
        swapped = sum(len(segment.layers) for segment in segments if segment.swap)
        means = [f"recomputes {count(sum(redone), 'layer')} in {count(len(redone), 'segment')}"]
        means = means * bool(redone) + [f"swaps {count(swapped, 'layer')}"] * bool(swapped)
        words = " and ".join(means) or "keeps its activations"
        yield f"{role_names(job)[rank]} {words}, to hold {Bytes(plan.memory[rank])}"
    for number, worker in enumerate(job.worker[:_MOST_SHOWN]):
        if isinstance(worker.splits, dict):
            splits = (own for own in worker.shares or () if isinstance(own, tuple))
            ratios = (" : ".join(f"{n:g}" for n in own) for own in splits)
            types = listed([f"{name} {kind}" for name, kind in worker.splits.items()])
            yield f"worker[{number}] splits by {', and by '.join(ratios)}; types: {types}"
    if job.optimizer.warmup_steps > plan.attempt.last:
        yield f"note: the run ends before its {job.optimizer.warmup_steps:,} steps of warm-up do"


def staleness(rule: Staleness) -> str:
    others = "unbounded" if rule.global_threshold is None else f"at most {rule.global_threshold}"
    return f"local staleness at most {rule.local_threshold}, global staleness {others}"


def ranks(plan: ExecutionPlan) -> Iterator[str]:
    """A table of each rank's role, device and layers."""
    layout, names = plan.layout, role_names(plan.job)
    rows: list[list[object]] = [
        ["rank", "role", "device", "batch", "cuts", "parameters", "memory", "layers"]
    ]
    for rank, role in enumerate(layout.stages):
        worker, size = layout.workers[role.worker], f"{sum(block.size for block in role.blocks):,}"
        device = layout.device(rank) + f" ({worker.each('kinds')[role.place]})" * bool(worker.kinds)
        layers = "; ".join(_layers(plan, chunk.layers) for chunk in role.chunks)
        cuts = list(worker.cuts or ())
        rows.append(
            [
                rank,
                names[rank],
                device,
                worker.batch_size,
                cuts,
                size,
                Bytes(plan.memory[rank]),
                layers,
            ]
        )
    held: Counter[int] = Counter()
    for segment in chain.from_iterable(layout.segments):
        held[segment.rank] += segment.span.stop - segment.span.start
    for rank in layout.servers:
        rows.append([rank, names[rank], layout.device(rank), "", "", f"{held[rank]:,}", "", ""])
    if plan.job.hosts:
        for row, host in zip(rows, ["host", *plan.job.hosts], strict=True):
            row.insert(2, host)
    yield from table(rows)
    if plan.rule.exact and plan.layout.servers:
        copies = len(plan.layout.workers) * ((plan.rule.bound or 0) + 1)
        nbytes = copies * sum(block.nbytes for block in plan.layout.blocks)
        yield f"determinism keeps up to {copies} copies on the servers: {nbytes / 2**20:,.2f} MiB"


def table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    """The rows as lines, in left-aligned columns."""
    cells = [[*map(str, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _layers(plan: ExecutionPlan, indices: range) -> str:
    layers = [plan.model.layers[index] for index in indices]
    labels = [n.label if n.name.isdecimal() else f"{n.name} {n.label}".lstrip() for n in layers]
    shown = labels if len(labels) <= 4 else [labels[0], "...", labels[-1]]
    return f"{indices[0]}-{indices[-1]}: {', '.join(shown)}"


def schedule(plan: ExecutionPlan) -> Iterator[str]:
    """The start of the deepest worker's schedule, if all its stages were equally fast."""
    pipeline, role = plan.strategy.pipeline, max(plan.layout.stages, key=lambda role: role.stages)
    chunks, whole = len(role.chunks), pipeline.microbatches == 1
    if role.stages * pipeline.microbatches * chunks > _MOST_DRAWN:
        return
    minibatches = plan.attempt.minibatches(role.worker)[: 12 if whole else 2]
    key = "F forward, B backward" + ", W weight gradient" * pipeline.traits.splits_backward
    key += ", small letters for later chunks" * (chunks > 1)
    yield f"worker {role.worker}, by {'minibatch' if whole else 'micro-batch'} ({key}, | update):"
    yield from draw(pipeline.play(role.stages, minibatches), whole)


def result(summary: dict[str, Any]) -> str:
    """One line on a finished run, from its summary."""
    text = (
        "trained on {samples:,} samples in {seconds:.2f} s, "
        "{samples_per_second:,.0f} samples/s ({timing})"
    )
    if "predicted_samples_per_second" in summary:
        text += "; the plan predicted {predicted_samples_per_second:,.0f}"
    if summary["stopped"] not in ("completed", "interrupted"):
        text += "; stopped at {stopped}"
    if "test_accuracy" in summary:
        text += "; test accuracy {test_accuracy:.2%}"
    elif summary.get("test_loss") is not None:
        text += "; test loss {test_loss:.4f}"
    return text.format_map(summary)
