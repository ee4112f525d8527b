"""A job in words, for the start of a run and for --dry-run."""

from collections.abc import Iterator

from hetps._errors import count
from hetps._runtime.blueprint import Blueprint


def overview(blueprint: Blueprint) -> Iterator[str]:
    job, rule = blueprint.job, blueprint.rule
    stages = sorted({worker.stages for worker in blueprint.workers})
    depth = count(stages[0], "stage") if len(stages) == 1 else f"{stages[0]} to {stages[-1]} stages"
    joined = count(len(blueprint.servers), "server") if blueprint.servers else "all-reduce"
    yield (
        f"{count(job.ranks, 'rank')}: {count(len(blueprint.workers), 'worker')} of {depth}, "
        f"joined by {joined}; {count(blueprint.minibatches, 'minibatch')} each"
    )
    settings = [f"mode {job.sync.mode}", f"schedule {job.pipeline.schedule}"]
    if job.sync.mode == "wsp" or job.pipeline.schedule == "hetpipe":
        settings.append(f"Nm = {job.pipeline.Nm}")
    if job.sync.mode in ("wsp", "ssp"):
        settings.append(f"D = {job.sync.D}")
    settings += ["deterministic"] * rule.exact + ["emulated device speeds"] * job.emulated
    others = "unbounded" if rule.global_threshold is None else f"at most {rule.global_threshold}"
    yield ", ".join(settings)
    yield f"local staleness at most {rule.local_threshold}, global staleness {others}"
    if job.optimizer.warmup_steps > blueprint.minibatches:
        yield f"note: the run ends before its {job.optimizer.warmup_steps:,} steps of warm-up do"


def ranks(blueprint: Blueprint) -> Iterator[str]:
    rows = [("rank", "role", "device", "batch", "cuts", "parameters", "layers")]
    for rank, role in enumerate(blueprint.stages):
        worker, layers = blueprint.workers[role.worker], role.layers
        labels = [blueprint.model.layers[index].label for index in layers]
        shown = labels if len(labels) <= 4 else [labels[0], "...", labels[-1]]
        rows.append(
            (
                str(rank),
                blueprint.role_name(rank),
                blueprint.device(rank),
                str(worker.batch_size),
                str(list(worker.cuts or ())),
                f"{sum(block.size for block in role.blocks):,}",
                f"{layers[0]}-{layers[-1]}: {', '.join(shown)}",
            )
        )
    for rank in blueprint.servers:
        held = (s.span for segments in blueprint.segments for s in segments if s.rank == rank)
        size = sum(span.stop - span.start for span in held)
        rows.append(
            (str(rank), blueprint.role_name(rank), blueprint.device(rank), "", "", f"{size:,}", "")
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
    if blueprint.rule.exact and blueprint.servers:
        copies = len(blueprint.workers) * ((blueprint.rule.bound or 0) + 1)
        nbytes = copies * sum(block.size * block.dtype.itemsize for block in blueprint.blocks)
        yield f"determinism keeps up to {copies} copies on the servers: {nbytes / 2**20:,.2f} MiB"
