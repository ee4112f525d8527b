"""Finds out what a module's forward pass does besides computing its output.

It runs on real samples before the module is traced or cut, and leaves the buffers as they were.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from hetps._core.devices import Array
from hetps._core.errors import InputError
from hetps._data.structure import LABELS, Structure
from hetps._model.interface import BufferUpdate
from hetps._model.pytorch.calls import Call, merged, record
from hetps._model.pytorch.criterion import Criterion, scores_of, tensors_in
from hetps._model.pytorch.module import call, evaluating, graph_of, invoke, taking, tensors_of
from hetps._model.pytorch.units import input_name


class Behaviour(NamedTuple):
    """What the probe found out. The first three fields become those of `Model`."""

    buffer_updates: dict[str, BufferUpdate]
    mixing: list[str]
    """The layers that keep statistics of their samples."""
    fewest_samples: int
    draws_outside_pytorch: bool
    """Whether it draws from Python's or NumPy's random generator."""


class _Pass(NamedTuple):
    """The result of one trial forward pass."""

    output: Any
    targets: torch.Tensor
    changed: dict[str, torch.Tensor]
    """The new value of each buffer that it wrote to."""


def probe(
    module: nn.Module,
    criterion: Criterion,
    inputs: Sequence[Array],
    targets: Array,
    structure: Structure,
) -> Behaviour:
    """Runs the module on three samples. Raises `InputError` for what stages could not repeat."""

    def run(*rows: int) -> _Pass:
        return _forward(
            module, criterion, [x[[*rows]] for x in inputs], targets[[*rows]], structure
        )

    generators = _generator_states()
    if criterion.is_own:
        _learn_count(module, criterion, inputs, structure)
    # Other samples and another number of them, to tell what depends on either.
    many, fewest = run(1, 2, 1), 1
    try:
        few = run(0)
        if _is_finite(many.output) and not _is_finite(few.output):
            raise FloatingPointError
    except Exception:  # As from batch norm, or from a squeeze() that drops the batch axis.
        few, fewest = run(0, 0), 2
    with torch.no_grad():
        criterion.calibrate([many.output, few.output], [many.targets, few.targets])

    updates: dict[str, BufferUpdate] = {}
    mixing, names = [], {id(tensor): name for name, tensor in module.named_buffers()}
    for path, layer in module.named_modules():
        own = [names[id(tensor)] for tensor in layer.buffers(recurse=False)]
        if written := [name for name in own if name in many.changed or name in few.changed]:
            alike = all(_equal(many.changed.get(name), few.changed.get(name)) for name in written)
            updates |= dict.fromkeys(own, "per minibatch" if alike else "per micro-batch")
            mixing += [] if alike else [label(path, layer)]
    return Behaviour(updates, mixing, fewest, _generator_states() != generators)


def _learn_count(
    module: nn.Module, criterion: Criterion, inputs: Sequence[Array], structure: Structure
) -> None:
    leaves = [torch.tensor(array) for array in inputs]
    if (labels := structure.keyword(LABELS, leaves)) is not None:
        if labels.ndim > 1 and not labels.is_floating_point():
            labels[..., :2].clamp_(min=0)  # So that each way of counting gives another number.
        with evaluating(module), taking(inputs, "the training data", *_of(structure)):
            criterion.learn_count(lambda: invoke(module, leaves, structure), labels)


def calls_of(module: nn.Module, inputs: Sequence[Array], structure: Structure) -> list[Call]:
    """The calls of its blocks in eval mode, where layer drop leaves none out, and in training."""

    def one_pass() -> list[Call]:
        named = {input_name(number): torch.tensor(each) for number, each in enumerate(inputs)}
        return record(module, named, lambda: invoke(module, [*named.values()], structure))

    with evaluating(module):
        first = one_pass()
    with _restoring_buffers(module):
        return merged(first, one_pass())


@contextmanager
def _restoring_buffers(module: nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Yields a copy of each buffer, by name, and puts those back at the end."""
    buffers = dict(module.named_buffers())
    slots = [(layer._buffers, dict(layer._buffers)) for layer in module.modules()]
    values = {name: each.clone() for name, each in buffers.items()}
    try:
        yield values
    finally:
        for held, originals in slots:
            held.update(originals)
        for name, value in values.items():
            buffers[name].data = value


def _of(structure: Structure) -> tuple[type[Exception], ...]:
    """What a model raises for keywords that it does not take, or misses."""
    return (TypeError, ValueError) if structure.spec else ()


def label(path: str, layer: nn.Module) -> str:
    return f"layer {path} ({type(layer).__name__})" if path else type(layer).__name__


def _forward(
    module: nn.Module,
    criterion: Criterion,
    inputs: Sequence[Array],
    targets: Array,
    structure: Structure,
) -> _Pass:
    """Runs one trial pass, notes the buffers that it changed, and restores them."""
    before = tensors_of(module)
    marks = {name: (each.data_ptr(), each._version) for name, each in before.items()}
    with _restoring_buffers(module) as values:
        torch.manual_seed(0)
        with (
            torch.enable_grad(),
            taking(inputs, "the training data", *_of(structure)),
            _Writes() as writes,
        ):
            output = call(module, inputs, structure)
        after = tensors_of(module)
        changed = {
            name: now.detach().clone()
            for name, was in before.items()
            if (now := after.get(name, was)) is not was
            or (now.data_ptr(), now._version) != marks[name]
            or now.untyped_storage().data_ptr() in writes.storages
            or (name in values and not _equal(now, values[name]))
        }
    for name in (name for name in changed if name not in values):
        raise InputError(
            f"model.torch: the forward pass changes the parameter {name}, but only the optimizer's "
            "steps reach the other workers. Make it a buffer, with register_buffer; or, to "
            "constrain a trained weight, use a changed copy of it in forward."
        )
    if _reaches_parameters(output, besides=[*module.parameters()]):
        raise InputError(
            "model.torch: the forward pass reads a parameter that is not among the model's own, "
            "such as through a closure or a plain list. Register it, or its layer, on the model; "
            "or freeze it with requires_grad_(False)."
        )
    output = tree_map_only(torch.Tensor, torch.Tensor.detach, output)
    _check_loss(criterion, output, labels := torch.tensor(targets))
    return _Pass(output, labels, changed)


def _check_loss(criterion: Criterion, output: Any, targets: torch.Tensor) -> None:
    if criterion.is_default:
        if getattr(scores := scores_of(output), "ndim", 0) != 2 or targets.ndim != 1:
            raise InputError(
                "the default loss needs one row of class scores and one class number per "
                "sample; name a function for yours in model.loss."
            )
        targets.clamp_(0, scores.shape[1] - 1)  # Labels have a check of their own.
    with torch.enable_grad():
        value = criterion(output, targets, divisor=1).value
    if _reaches_parameters(value, besides=[]):
        raise InputError(
            "model.loss reads a parameter, but hetps trains only through the model's output. "
            "Compute that term in the model and return it, use optimizer.weight_decay, or freeze "
            "the parameter with requires_grad_(False)."
        )


def _reaches_parameters(value: Any, besides: Sequence[nn.Parameter]) -> bool:
    leaves = (getattr(node, "variable", None) for node in graph_of(tensors_in(value)))
    known = {*map(id, besides)}
    return any(isinstance(leaf, nn.Parameter) and id(leaf) not in known for leaf in leaves)


class _Writes(TorchFunctionMode):
    """Records in-place writes, also those through `.data`, which leave a tensor's version alone."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [
            each
            for each in tensors_in((args, kwargs))
            if each.layout == torch.strided and not each.is_nested and each.numel()
        ]
        versions = [each._version for each in tensors]
        result = func(*args, **(kwargs or {}))
        for tensor, version in zip(tensors, versions, strict=True):
            if tensor._version != version:
                self.storages.add(tensor.untyped_storage().data_ptr())
        return result


def _equal(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return False
    return bool(((one == other) | (one.isnan() & other.isnan())).all())


def _is_finite(output: Any) -> bool:
    return all(each.isfinite().all() for each in tensors_in(output))


def _generator_states() -> object:
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position
