"""A user's `torch.nn.Sequential` as a model."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from hetps._devices import Array
from hetps._errors import InputError
from hetps._layout import Parameter
from hetps._nn.model import Context, Layer, Model, Stage, Values, Weights


class TorchModel(Model):
    def __init__(self, reference: str, dtype: str, seed: int) -> None:
        self.dtype = np.dtype(dtype)
        torch.manual_seed(seed % 2**64)
        self._module = _build(reference).to(getattr(torch, dtype))
        # Not named_children, which lists a module that is used twice only once.
        self._children = [
            (name, child) for name, child in self._module._modules.items() if child is not None
        ]
        self.layers = [
            Layer(
                type(child).__name__,
                tuple(
                    Parameter(name, tuple(value.shape), self.dtype)
                    for name, value in child.named_parameters(prefix)
                ),
            )
            for prefix, child in self._children
        ]

    def initial(self, parameter: Parameter) -> Array:
        return self._module.get_parameter(parameter.name).detach().numpy()

    def stage(self, layers: range) -> Stage:
        return _TorchStage([(index, *self._children[index]) for index in layers])

    def classes(self, inputs: Array, source: str) -> int:
        try:
            with torch.no_grad():
                scores = self._module.eval()(torch.tensor(inputs))
        except RuntimeError as error:
            raise InputError(
                f"the model cannot take {source}, with samples of shape {inputs.shape[1:]}: {error}"
            ) from None
        if not isinstance(scores, torch.Tensor) or scores.ndim != 2:
            raise InputError("the model must return one row of class scores per sample.")
        return scores.shape[1]


class _TorchStage:
    def __init__(self, children: list[tuple[int, str, torch.nn.Module]]) -> None:
        self._children = children
        self._first = children[0][0] == 0
        self._slots = [
            (f"{path}.{name}", module._parameters, name)
            for _, prefix, child in children
            for path, module in child.named_modules(prefix=prefix)
            for name, _ in module.named_parameters(recurse=False)
        ]
        # The first backward pass imports much of PyTorch, which is no part of training's time.
        torch.autograd.backward(torch.ones(1, requires_grad=True).clone(), torch.ones(1))

    def forward(self, weights: Weights, inputs: Values, context: Context) -> tuple[Values, Any]:
        training = context.stream is not None
        leaves = {
            name: torch.from_numpy(weights[name]).requires_grad_() for name, *_ in self._slots
        }
        (x,) = inputs
        source = torch.from_numpy(x).requires_grad_(not self._first)
        with self._bound(leaves), torch.set_grad_enabled(training):
            # A copy, since the first layer may work in place.
            y = source.clone()
            for index, _, child in self._children:
                if child.training != training:
                    child.train(training)
                if context.stream:
                    torch.default_generator.manual_seed(hash((*context.stream, index)))
                y = child(y)
                context.poll()
        if not isinstance(y, torch.Tensor):
            raise InputError("this version passes only a single tensor from stage to stage.")
        return (y.detach().contiguous().numpy(),), (leaves, source, y)

    def backward(self, tape: Any, errors: Values, gradients: Weights, context: Context) -> Values:
        leaves, source, y = tape
        if y.requires_grad:
            # Bound again, for layers that rerun their forward pass under torch.utils.checkpoint.
            with self._bound(leaves):
                y.backward(torch.from_numpy(errors[0]))
        for name, leaf in leaves.items():
            gradients[name][...] = 0 if leaf.grad is None else leaf.grad.numpy()
        if self._first:
            return ()
        error = torch.zeros_like(source) if source.grad is None else source.grad
        return (error.contiguous().numpy(),)

    @contextmanager
    def _bound(self, leaves: dict[str, Any]) -> Iterator[None]:
        originals = [slots[key] for _, slots, key in self._slots]
        try:
            for name, slots, key in self._slots:
                slots[key] = leaves[name]
            yield
        finally:
            for (_, slots, key), original in zip(self._slots, originals, strict=True):
                slots[key] = original


def _build(reference: str) -> torch.nn.Sequential:
    location, _, name = reference.rpartition(":")
    function = getattr(_import(location), name, None)
    if not callable(function):
        raise InputError(f"model.torch: {location} has no function {name!r}.")
    module = function()
    if not isinstance(module, torch.nn.Sequential):
        raise InputError(
            f"model.torch: {name}() returned {type(module).__name__}; this version needs a "
            "torch.nn.Sequential."
        )
    every = dict(module.named_parameters(remove_duplicate=False))
    unsupported = {
        "buffers": [name for name, _ in module.named_buffers()],
        "tied weights": sorted(every.keys() - dict(module.named_parameters()).keys()),
        "frozen parameters": [name for name, value in every.items() if not value.requires_grad],
    }
    for kind, names in unsupported.items():
        if names:
            raise InputError(f"model.torch: this version cannot train {kind}, such as {names[0]}.")
    if not every or type(module).forward is not torch.nn.Sequential.forward:
        raise InputError("model.torch: the Sequential needs parameters, and no forward of its own.")
    return module


def _import(location: str) -> ModuleType:
    if not location.endswith(".py"):
        try:
            return importlib.import_module(location)
        except ModuleNotFoundError as error:
            if not f"{location}.".startswith(f"{error.name}."):
                raise
            raise InputError(
                f"model.torch: there is no {location}.py beside the job file, and no such module."
            ) from None
    path = Path(location)
    spec = spec_from_file_location(path.stem, path)
    if not path.is_file() or not spec or not spec.loader:
        raise InputError(f"model.torch: {path} does not exist.")
    sys.path.insert(0, str(path.parent))
    module = module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module
