"""Runs any optimizer of torch.optim, with its scheduler, on a flat buffer of whole parameters."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from hetps._core.devices import Array, as_tensor, device_of, to_host, view
from hetps._core.errors import HetpsError, InputError
from hetps._formats import references
from hetps._formats.job import OptimizerConfig
from hetps._model.layout import Block, Parameter
from hetps._model.optimizers import Optimizer

_NUMBER = " number"  # Marks state that is no tensor.
_TRIAL_STEPS, _TRIAL_LENGTH = 3, 3


class TorchOptimizer(Optimizer):
    """The user's optimizer for some parameters. It steps a copy, since versions never change."""

    def __init__(
        self,
        settings: OptimizerConfig,
        schedule_step: Callable[[int], int],
        spans: Sequence[tuple[Parameter, slice]],
    ) -> None:
        """`schedule_step` gives each minibatch's step in the schedule, from 1."""
        super().__init__()
        self._settings, self._schedule_step, self._spans = settings, schedule_step, spans
        self._named: dict[str, nn.Parameter] = {}
        self._optimizer: torch.optim.Optimizer | None = None
        self._scheduler: Any = None
        self._scheduled = 1

    def step(
        self,
        gradient: Array,
        weights: Array,
        minibatch: int,
        lag: float,
        share: float = 1.0,
        onto: Array | None = None,
        unused: Collection[str] = (),
    ) -> Array:
        self.steps += 1
        stepped = device_of(weights).lease(weights.size, weights.dtype)
        stepped[...] = weights
        self._bind(as_tensor(stepped), as_tensor(gradient), unused)
        self._advance_schedule(self._schedule_step(minibatch))
        if self._optimizer:
            self._optimizer.step()
        for parameter in self._named.values():  # Or they would keep both buffers from their pool.
            parameter.grad, parameter.data = None, parameter.new_empty(()).expand_as(parameter)
        factor = share / (1 + lag) ** self._settings.damping
        if onto is weights and factor == 1:
            gradient[...] = stepped
            return gradient
        np.subtract(stepped, weights, out=gradient)
        gradient *= factor
        return gradient if onto is None else np.add(gradient, onto, out=gradient)

    def _bind(self, weights: torch.Tensor, gradient: torch.Tensor, unused: Collection[str]) -> None:
        is_first = not self._named
        for each, span in self._spans:
            values = weights[span].view(each.shape)
            if is_first:
                self._named[each.name] = nn.Parameter(values)
            (parameter := self._named[each.name]).data = values
            parameter.grad = None if each.name in unused else gradient[span].view(each.shape)
        if is_first and self._named:
            self._make()

    def _make(self) -> None:
        function = references.load(self._settings.torch or "", "optimizer.torch")
        try:
            optimizer = function(list(self._named.items()))
        except ValueError as error:
            if "empty parameter list" in str(error):  # It trains none of this rank's parameters.
                return
            raise
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(
                f"optimizer.torch returned {type(optimizer).__name__}; it must return a "
                "torch.optim.Optimizer."
            )
        if reference := self._settings.scheduler:
            self._scheduler = references.load(reference, "optimizer.scheduler")(optimizer)
            if not isinstance(self._scheduler, torch.optim.lr_scheduler.LRScheduler) or isinstance(
                self._scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau
            ):
                raise InputError(
                    f"optimizer.scheduler returned {type(self._scheduler).__name__}; it must "
                    "return a scheduler of torch.optim.lr_scheduler that steps without a metric."
                )
        for (key, name), values in super().by_parameter().items():
            parameter, own = self._named[name], values.copy()
            state = own.item() if key.endswith(_NUMBER) else as_tensor(own)
            is_array = own.ndim or key != "step"  # PyTorch counts steps on the CPU.
            moves = isinstance(state, torch.Tensor) and is_array
            optimizer.state[parameter][key.removesuffix(_NUMBER)] = (
                state.to(parameter.device) if moves else state
            )
        self._optimizer, self.inherited = optimizer, {}

    def _advance_schedule(self, step: int) -> None:
        """A scheduler keeps no state of its own here: after a resume it is stepped anew."""
        with warnings.catch_warnings(action="ignore"):  # Of steps before the optimizer's first.
            while self._scheduler and self._scheduled < step:
                self._scheduler.step()
                self._scheduled += 1

    def by_parameter(self) -> Mapping[tuple[str, str], Array]:
        if not self._optimizer:
            return super().by_parameter()
        found = {}
        for name, parameter in self._named.items():
            for key, value in self._optimizer.state.get(parameter, {}).items():
                if isinstance(value, torch.Tensor):
                    found[key, name] = to_host(view(value))
                elif isinstance(value, bool | int | float):
                    found[key + _NUMBER, name] = np.array(value)
                elif value is not None:
                    raise InputError(
                        f"optimizer.torch keeps a {type(value).__name__} as its {key!r}, but a "
                        "checkpoint holds only tensors and numbers; choose another optimizer."
                    )
        return found


def check(settings: OptimizerConfig, parameters: Sequence[Parameter]) -> None:
    """Refuses an optimizer whose result would depend on which parameters a rank has.

    It is tried on tiny tensors with the model's names: all together, and in two halves.
    """
    small = [
        Parameter(each.name, tuple(min(n, _TRIAL_LENGTH) for n in each.shape), np.dtype("f8"))
        for each in parameters
    ]
    whole, half = Block(0, tuple(small)), len(small) // 2
    start, *gradients = np.random.default_rng(0).normal(size=(1 + _TRIAL_STEPS, whole.size))

    def trained(part: Sequence[Parameter], first: int) -> Array:
        block = Block(0, tuple(part))
        optimizer, span = (
            TorchOptimizer(settings, int, block.spans),
            slice(first, first + block.size),
        )
        weights = start[span].copy()
        for number, gradient in enumerate(gradients, 1):
            weights = optimizer.step(gradient[span].copy(), weights, number, 0, onto=weights)
        optimizer.by_parameter()
        return np.asarray(weights - start[span])

    try:
        together = trained(small, 0)
        apart = [trained(small[:half], 0), trained(small[half:], sum(p.size for p in small[:half]))]
    except HetpsError:
        raise
    except Exception as error:
        if "closure" in str(error):
            raise InputError(
                "optimizer.torch needs a closure to compute the loss again, which a pipeline has "
                "none of; choose an optimizer that steps on the gradients alone, such as AdamW."
            ) from None
        raise InputError(
            f"optimizer.torch fails on some of the model's parameters. {references.explain(error)}"
            "\nEach rank passes it only those that it updates, so choose groups by name or shape."
        ) from None
    if not together.any() and not settings.scheduler:
        raise InputError("optimizer.torch changes no parameter; pass it those that it is given.")
    if not np.allclose(together, np.concatenate(apart), rtol=1e-6, atol=0, equal_nan=True):
        raise InputError(
            "optimizer.torch steps a parameter differently beside other parameters, but each rank "
            "has only some. Choose its groups by name or shape, clip with optimizer.clip_norm, "
            "and use an optimizer that works parameter by parameter."
        )
