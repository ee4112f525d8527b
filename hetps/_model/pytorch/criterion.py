"""Computes a PyTorch model's loss as a sum and a count, both of which add up over micro-batches."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hetps._core.errors import InputError
from hetps._data.labels import IGNORED
from hetps._data.structure import FLAT, Structure
from hetps._formats import references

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


Counting = Literal["samples", "labels", "later labels"]
"""What a model's own loss is the mean over. A causal model never predicts its first label."""


class Calibration(NamedTuple):
    """What trial passes have shown of a loss."""

    unit: float = 1.0
    """The count of a typical sample."""
    can_cut: bool = False
    """Whether every tensor of the output has a row for each sample."""
    counting: Counting = "samples"


class Criterion:
    """Calls `model.loss`, the model's own or the default loss, and finds what it averages over.

    A (sum, count) pair gives the count itself. For the result of one of PyTorch's loss functions,
    the count follows from the call's arguments. Any other scalar is taken for a mean over the
    samples, and that assumption is tested as training goes on.
    """

    def __init__(self, reference: str | None, structure: Structure = FLAT) -> None:
        function = references.load(reference, "model.loss") if reference else None
        self._module = function if isinstance(function, torch.nn.Module) else None
        self._function, self.is_own = function, structure.is_one_dict and not function
        if structure.has_nested_targets:
            if not function:
                raise InputError(
                    "the targets are nested; name a loss that takes them in model.loss."
                )
            self._function = lambda pair, _: function(*pair)
        self.calibration, self._largest = Calibration(), 0.0
        self._knows_count: bool | None = None
        """Whether the first result came with a count."""

    @property
    def is_default(self) -> bool:
        return not (self._function or self.is_own)

    def calibrate(self, outputs: Sequence[Any], targets: Sequence[torch.Tensor]) -> None:
        """Learns the loss's typical count from the outputs for batches of different sizes."""
        can_cut = all(
            tensor.ndim == 0 or len(tensor) == len(own)
            for output, own in zip(outputs, targets, strict=True)
            for tensor in tensors_in(output)
        )
        self.calibration = self.calibration._replace(can_cut=can_cut)
        if not self.is_default:
            self._take_unit(self(outputs[0], targets[0], divisor=1).counted, len(targets[0]))

    def _take_unit(self, count: float, rows: int) -> None:
        # Counted in typical samples, a round of sequences of one length needs no rescaling.
        self.calibration = self.calibration._replace(unit=count * self._unit / rows or 1.0)

    @property
    def _unit(self) -> float:
        return self.calibration.unit

    def learn_count(self, forward: Callable[[], object], labels: torch.Tensor) -> None:
        """Finds out what the model's own loss counts, from a pass on these `labels`."""
        with _LossCalls() as calls:
            forward()
        denominators = [call.denominator() for call in calls.made]
        for counting in get_args(Counting):
            if _counted(counting, labels) in denominators:
                self.calibration = self.calibration._replace(counting=counting)
                return

    def take_typical(self, labels: torch.Tensor) -> None:
        """Sets the typical count of the model's own loss by these `labels`."""
        self._take_unit(_counted(self.calibration.counting, labels) / self._unit, len(labels))

    def __call__(
        self, output: Any, targets: torch.Tensor, divisor: float, ignores: bool = True
    ) -> LossTerm:
        """`divisor` is the number of samples that the loss is taken over, these among them."""
        rows = len(targets)
        if self.is_own:
            count = _counted(self.calibration.counting, targets) / self._unit
            return LossTerm(own_loss(output), count, count)
        if not self._function:
            mean = functional.cross_entropy(scores_of(output), targets.long())
            labelled = int((targets != IGNORED).sum()) if ignores else rows
            return LossTerm(mean, labelled, labelled)
        if self._module:  # It may hold the classes' weights.
            self._module.to(targets.device)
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
        if not self.calibration.can_cut or (rows := len(targets)) == 1 or not math.isfinite(mean):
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
        self.made: list[_LossCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, options = func(*args, **(kwargs or {})), kwargs or {}
        deprecated = (options.get("size_average"), options.get("reduce")) != (None, None)
        if "reduction" in options and func.__module__ == functional.__name__ and not deprecated:
            self.made.append(_LossCall(func, args, options, result, result._version))
        return result

    def that_gave(self, value: torch.Tensor) -> _LossCall | None:
        """The call that returned `value`, unless `value` has since been changed in place."""
        same = (call for call in self.made if call.result is value)
        return next((call for call in same if call.version == value._version), None)


def _counted(counting: Counting, labels: torch.Tensor) -> int:
    if counting == "samples":
        return len(labels)
    return int(((labels if counting == "labels" else labels[..., 1:]) != IGNORED).sum())


def own_loss(output: Any) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if not isinstance(loss, torch.Tensor) or loss.ndim:
        raise InputError(
            "each batch is one dict, so the model's output must have a scalar `loss`, and it has "
            'none. Add "labels" to the batch, or name a function in model.loss.'
        )
    return loss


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
        return output.get("logits", next((v for k, v in output.items() if k != "loss"), None))
    return output[0] if isinstance(output, tuple | list) and output else output
