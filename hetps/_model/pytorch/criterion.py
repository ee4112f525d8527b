"""Computes a PyTorch model's loss as a sum and a count, both of which add up over micro-batches."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hetps._core.errors import InputError
from hetps._formats import references
from hetps._model.loss import IGNORED

RETURN_THE_PAIR = (
    "Return the pair (sum, count) from model.loss, such as ((losses * mask).sum(), mask.sum()). "
    "A loss that compares samples with each other needs pipeline.microbatches = 1, and under "
    '"bsp" a single worker.'
)
_TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-4}


class LossTerm(NamedTuple):
    """A micro-batch's loss. Its sum is `value * factor`, and `counted` is its count."""

    value: torch.Tensor
    factor: float
    counted: float


class Criterion:
    """Calls `model.loss`, or the default loss, and works out what it averages over.

    A (sum, count) pair gives the count itself. For the result of one of PyTorch's loss functions,
    the count follows from the call's arguments. Any other scalar is taken for a mean over the
    samples, and that assumption is tested as training goes on.
    """

    def __init__(self, reference: str | None) -> None:
        self._function = references.load(reference, "model.loss") if reference else None
        self._unit, self._largest, self._can_cut = 1.0, 0.0, False
        self._knows_count: bool | None = None
        """Whether the first result came with a count."""

    @property
    def is_default(self) -> bool:
        return self._function is None

    def calibrate(self, outputs: Sequence[Any], targets: Sequence[torch.Tensor]) -> None:
        """Learns the loss's typical count from the outputs for batches of different sizes."""
        self._can_cut = all(
            tensor.ndim == 0 or len(tensor) == len(own)
            for output, own in zip(outputs, targets, strict=True)
            for tensor in tensors_in(output)
        )
        # Counted in typical samples, a round of sequences of one length needs no rescaling.
        rows = len(targets[0])
        count = self(outputs[0], targets[0], divisor=1).counted
        self._unit = count / rows if count and not self.is_default else 1.0

    def __call__(
        self, output: Any, targets: torch.Tensor, divisor: float, ignores: bool = True
    ) -> LossTerm:
        """`divisor` is the number of samples that the loss is taken over, these among them."""
        rows = len(targets)
        if not self._function:
            mean = functional.cross_entropy(scores_of(output), targets.long())
            count = int((targets != IGNORED).sum()) if ignores else rows
            return LossTerm(mean, count, count)
        if isinstance(self._function, torch.nn.Module):  # It may hold the classes' weights.
            self._function.to(targets.device)
        with _LossCalls() as calls:
            value = self._function(output, targets)
        is_pair, is_part = isinstance(value, tuple | list) and len(value) == 2, rows + 0.5 < divisor
        call = None if is_pair else calls.that_gave(_scalar(value))
        if self._knows_count is None:
            self._knows_count = bool(is_pair or call)
        if is_part and self._knows_count != bool(is_pair or call):
            raise InputError(
                "model.loss computes its mean in one way for some samples and in another for "
                f"others, so hetps cannot tell how to add them up. {RETURN_THE_PAIR}"
            )
        if is_pair:
            return LossTerm(_scalar(value[0]), 1 / self._unit, _count(value[1]) / self._unit)
        if not call:
            if is_part:
                self._check_mean(output, targets, value.item())
            return LossTerm(value, rows, rows)
        if call.options["reduction"] == "sum":
            return LossTerm(value, 1, rows / divisor)
        return LossTerm(value, *[call.denominator() / self._unit] * 2)

    @torch.no_grad()
    def _check_mean(self, output: Any, targets: torch.Tensor, mean: float) -> None:
        """Raises unless `mean` is the weighted mean of the first sample's loss and the rest's."""
        if not self._can_cut or (rows := len(targets)) == 1 or not math.isfinite(mean):
            return

        def of(span: slice) -> float:
            assert self._function
            part = tree_map_only(torch.Tensor, lambda t: t[span] if t.ndim else t, output)
            return float(self._function(part, targets[span]))

        try:
            joined = (of(slice(1)) + of(slice(1, None)) * (rows - 1)) / rows
        except (RuntimeError, IndexError, ValueError):  # It cannot take a single sample.
            return
        self._largest = max(self._largest, abs(mean))
        allowed = max(_TOLERANCE.get(t.dtype, 0) for t in tensors_in(output)) * self._largest
        # A loss that draws random numbers does not even agree with itself.
        if not abs(joined - mean) <= allowed and of(slice(None)) == mean:
            raise InputError(
                f"model.loss depends on how a minibatch is cut: it is {mean:.6g} for {rows} "
                f"samples together, and {joined:.6g} as the mean of two parts. {RETURN_THE_PAIR}"
            )


class _LossCall(NamedTuple):
    """One recorded call of a loss function in `torch.nn.functional`."""

    function: Callable[..., torch.Tensor]
    arguments: Sequence[Any]
    options: Mapping[str, Any]
    result: torch.Tensor
    version: int

    @torch.no_grad()
    def denominator(self) -> float:
        """What the function divided by."""
        (scores, targets, *_), weight = self.arguments, self.options.get("weight")
        by_class = self.function in (functional.cross_entropy, functional.nll_loss)
        if by_class and not targets.is_floating_point():
            counted = targets != self.options["ignore_index"]
            return float(counted.sum() if weight is None else weight[targets[counted].long()].sum())
        if self.options["reduction"] == "batchmean":
            return len(scores) if scores.ndim else 1
        if self.function in (functional.mse_loss, functional.l1_loss) and weight is not None:
            return float(weight.sum())
        return self.function(*self.arguments, **{**self.options, "reduction": "none"}).numel()


class _LossCalls(TorchFunctionMode):
    """Records the calls of PyTorch's loss functions, which its loss modules call too."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[_LossCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, options = func(*args, **(kwargs or {})), kwargs or {}
        deprecated = (options.get("size_average"), options.get("reduce")) != (None, None)
        if "reduction" in options and func.__module__ == functional.__name__ and not deprecated:
            self._calls.append(_LossCall(func, args, options, result, result._version))
        return result

    def that_gave(self, value: torch.Tensor) -> _LossCall | None:
        """The call that returned `value`, unless `value` has since been changed in place."""
        same = (call for call in self._calls if call.result is value)
        return next((call for call in same if call.version == value._version), None)


def _scalar(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or value.ndim:
        raise InputError(
            "model.loss must return the mean over the samples as a scalar tensor, or a pair: the "
            "sum as a scalar tensor, and the count."
        )
    return value


def _count(value: Any) -> float:
    if not getattr(value, "requires_grad", False):
        try:
            if 0 <= (count := float(value)) < math.inf:
                return count
        except (TypeError, ValueError, RuntimeError):
            pass
    raise InputError(
        f"model.loss returned the count {value!r}; it must be one number, 0 or more, that needs "
        "no gradient."
    )


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def scores_of(output: Any) -> Any:
    """The class scores in a model's output: its logits, its first item, or the output itself."""
    if isinstance(output, Mapping):
        return output.get("logits", next(iter(output.values()), None))
    return output[0] if isinstance(output, tuple | list) and output else output
