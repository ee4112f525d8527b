"""The shares and the types of a worker's split stages: those that its job gives, or the best."""

import math

from hetps._core.errors import InputError, count, suggest
from hetps._costmodel.pipeline import PipelineCostModel
from hetps._formats.job import WorkerConfig
from hetps._model.interface import Model
from hetps._model.tensor_parallel.types import Product, Split, products


def given_splits(worker: WorkerConfig, model: Model) -> list[Split]:
    """Each stage's shares and types as the job gives them. What it leaves open is empty."""
    types = worker.splits or {}
    if isinstance(types, str):
        types = dict.fromkeys(_products(model, range(len(model.layers))), types)
    shares = worker.by_stage(worker.each("shares")) if worker.shares else [()] * worker.stages
    return [Split(own, types) for own in shares]


def with_splits(
    worker: WorkerConfig, number: int, model: Model, pipeline: PipelineCostModel
) -> WorkerConfig:
    """Checks the split stages of a worker that has its cuts, and fills in shares and types."""
    cuts = [*map(int, worker.cuts or ())]
    known: dict[str, Product] = {}
    for part, layers in enumerate(pipeline.layers(cuts)):
        if (width := worker.widths[pipeline.stage_of[part]]) > 1:
            where = f"worker[{number}] splits stage {pipeline.stage_of[part]} over {width} devices"
            _check(where, width, layers, model, given_splits(worker, model)[0])
            assert math.isfinite(pipeline.computing(part, layers.start, layers.stop))
            known |= _products(model, layers)
    named = worker.splits.keys() if isinstance(worker.splits, dict) else set()
    for name in sorted(named - known.keys()):
        raise InputError(
            f"worker[{number}].splits: no split stage has a linear or convolution layer {name!r}. "
            f"{suggest(name, known)}"
        )
    return pipeline.with_splits(worker, cuts)


def _products(model: Model, layers: range) -> dict[str, Product]:
    graphs = model.profile.graphs()
    return {each.name: each for index in layers for each in products(graphs[index] or ())}


def _check(where: str, width: int, layers: range, model: Model, given: Split) -> None:
    for index in (index for index in layers if not model.equivalents[index]):
        layer = model.layers[index]
        raise InputError(
            f"{where}, but layer {index} ({layer.name} {layer.label}) cannot be split. A split "
            "stage takes a Sequential's plain linear, convolution, batch norm, pooling, ReLU, "
            "dropout and flatten layers; put this one on a stage of one device."
        )
    if not (found := _products(model, layers)):
        raise InputError(f"{where}, but it has no linear or convolution layer; move the cuts.")
    for name, linear in found.items():
        sides = {"II": (linear.inputs, "input channel"), "III": (linear.outputs, "output channel")}
        if (side := sides.get(given.types.get(name, ""))) and side[0] < width:
            raise InputError(
                f"{where}, but layer {name} has only {count(*side)} for type {given.types[name]}; "
                "give it another type, or fewer devices."
            )
