"""Each worker's cuts: those that its job gives, checked, or else the best for its devices."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from hetps._core.errors import InputError, count, suggest
from hetps._costmodel.job import JobCostModel
from hetps._costmodel.splits import with_splits
from hetps._formats.job import Job, WorkerConfig
from hetps._model.interface import Model


def with_cuts(job: Job, model: Model, costs: JobCostModel) -> tuple[WorkerConfig, ...]:
    """The [[worker]] tables, with layer indices as cuts, and with their splits."""
    pipeline = costs.workload.pipeline
    known: dict[object, tuple[int, ...] | None] = {}

    def best(worker: WorkerConfig) -> tuple[int, ...] | None:
        plain = costs.pipeline(worker)
        key = (plain.placements, worker.batch_size, repr((worker.shares, worker.splits)))
        if key not in known:
            # Where a budget is tight, activations can be saved, and weights cannot.
            lean = costs.pipeline(worker, recompute=True)
            known[key] = plain.cuts() or lean.cuts() or lean.lightest_cuts()
        return known[key]

    def cuts(number: int, worker: WorkerConfig) -> tuple[int, ...]:
        chunks, layers = pipeline.chunks_of(worker.stages), len(model.layers)
        has = f"worker[{number}] has {worker.stages} stages" + f" of {chunks} chunks" * (chunks > 1)
        if worker.stages * chunks > layers:
            raise InputError(
                f"{has}, but the model has only {count(layers, 'layer')}; give it fewer devices, "
                "or use a deeper model."
            )
        if worker.cuts is not None or worker.stages == 1:
            return tuple(_layer_index(cut, number, model) for cut in worker.cuts or ())
        if not (found := best(worker)):
            is_split = worker.ranks > worker.stages
            why = "can be split as it asks" if is_split else "pass on plain tensors"
            raise InputError(
                f"{has}, but too few of the model's layers {why}; give it fewer devices, or "
                "cuts, to learn which layer is in the way."
            )
        return found

    def completed(number: int, worker: WorkerConfig) -> WorkerConfig:
        worker = replace(worker, cuts=(own := cuts(number, worker)))
        _check(own, number, job, model, pipeline.staggers)
        if worker.ranks == worker.stages:
            return worker
        return with_splits(worker, number, model, costs.pipeline(worker))

    return tuple(completed(*each) for each in enumerate(job.worker))


def _check(cuts: Sequence[int], number: int, job: Job, model: Model, staggers: bool) -> None:
    layers = len(model.layers)
    if any(first >= stop for first, stop in pairwise([0, *cuts, layers])):
        raise InputError(
            f"worker[{number}].cuts is {list(job.worker[number].cuts or ())}, but cuts must rise, "
            f"and lie from 1 to {layers - 1} for a model of {count(layers, 'layer')}."
        )
    for name, reach in model.layers_using.items() if staggers else ():
        if any(cut in reach[1:] for cut in cuts):
            raise InputError(
                f'"{job.pipeline.schedule}" runs each stage on weights of another age, so {name} '
                f'cannot be tied across the stages of worker[{number}]; use "2bw" or "hetpipe".'
            )


def _layer_index(cut: int | str, number: int, model: Model) -> int:
    if isinstance(cut, int):
        return cut
    for index, layer in enumerate(model.layers):
        if f"{layer.name}.".startswith(f"{cut}."):
            return index
    paths = (layer.name.split(".") for layer in model.layers if layer.name)
    depth = cut.count(".") + 1
    names = list(dict.fromkeys(".".join(path[:depth]) for path in paths))
    raise InputError(
        f"worker[{number}].cuts: the model cannot be cut at {cut!r}, which is no submodule that "
        f"runs, or lies within a child of a Sequential. {suggest(cut, names)}"
    )
