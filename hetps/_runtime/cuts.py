"""Each worker's cuts: those that its job gives, checked, or else the best for its devices."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

from msgspec.structs import replace

from hetps._cluster.demand import Demand
from hetps._cluster.pipeline import Pipeline
from hetps._cluster.seating import seats_of
from hetps._cluster.site import Seat, Site, nominal, nominal_seats
from hetps._errors import InputError, count, suggest
from hetps._job.spec import Job, Worker
from hetps._nn.model import Model


def with_cuts(job: Job, model: Model, site: Site | None) -> tuple[Worker, ...]:
    """The [[worker]] tables, with layer indices as cuts. A job with a `site` is seated there."""

    @cache
    def setting() -> tuple[Site, Demand]:
        return site or Site(nominal(job), model.anatomy), Demand.of(job)

    @cache
    def best(seats: tuple[Seat, ...], batch_size: int, chunks: int) -> tuple[int, ...] | None:
        pipeline = Pipeline(setting()[0], seats, setting()[1], batch_size, chunks)
        return pipeline.cuts() or pipeline.leanest_cuts()

    def cuts(number: int, worker: Worker) -> tuple[int, ...]:
        chunks, layers = job.chunks(worker), len(model.layers)
        has = f"worker[{number}] has {worker.stages} stages" + f" of {chunks} chunks" * (chunks > 1)
        if worker.stages * chunks > layers:
            raise InputError(
                f"{has}, but the model has only {count(layers, 'layer')}; give it fewer devices, "
                "or use a deeper model."
            )
        if worker.cuts is not None or worker.stages == 1:
            return tuple(_layer_index(cut, number, model) for cut in worker.cuts or ())
        seats = seats_of(worker) if site else nominal_seats(worker)
        if not (found := best(tuple(seats), worker.batch_size, chunks)):
            raise InputError(
                f"{has}, but too few of the model's layers pass on plain tensors for so many cuts; "
                "give it fewer devices."
            )
        return found

    return tuple(
        replace(worker, cuts=_checked(cuts(number, worker), number, job, model))
        for number, worker in enumerate(job.worker)
    )


def _checked(cuts: Sequence[int], number: int, job: Job, model: Model) -> tuple[int, ...]:
    layers = len(model.layers)
    if any(first >= stop for first, stop in pairwise([0, *cuts, layers])):
        raise InputError(
            f"worker[{number}].cuts is {list(job.worker[number].cuts or ())}, but cuts must rise, "
            f"and lie from 1 to {layers - 1} for a model of {count(layers, 'layer')}."
        )
    for name, reach in model.reach.items() if job.pipeline.schedule == "pipedream" else ():
        if any(cut in reach[1:] for cut in cuts):
            raise InputError(
                f'"pipedream" runs each stage on weights of another age, so {name} cannot be tied '
                f'across the stages of worker[{number}]; use "2bw" or "hetpipe".'
            )
    return tuple(cuts)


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
