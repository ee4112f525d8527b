"""Builds, copies and calls the user's module, as a plain training script would."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from hetps._core.devices import HOST, Array, Device, as_tensor, mapped
from hetps._core.errors import InputError
from hetps._core.seeding import seed_everything
from hetps._data.structure import FLAT, Structure
from hetps._formats import references
from hetps._formats.job import ModelConfig
from hetps._model.pytorch import pretrained


def build(
    settings: ModelConfig, seed: int, example: Sequence[Array], structure: Structure
) -> nn.Module:
    """Builds the module on the CPU, in training mode. Its parameters are not yet `cast`."""
    reference = settings.torch or ""
    function: Callable[[], Any] = partial(pretrained.load, settings)
    function = references.load(reference, "model.torch") if reference else function
    seed_everything(seed)
    torch.manual_seed(seed % 2**64)
    if not isinstance(module := function(), nn.Module):
        code = getattr(function, "__code__", None)
        where = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
        raise InputError(
            f"model.torch: {reference.rpartition(':')[2]}(){where} returned "
            f"{type(module).__name__}; it must return a torch.nn.Module."
        )
    _refuse_gradient_hooks(module)
    dtype, module = getattr(torch, settings.wide), module.cpu()
    if not module.training:  # As `from_pretrained` leaves it. Otherwise the modes are meant.
        module.train()
    if any(map(nn.parameter.is_lazy, tensors_of(module).values())):
        cast(module, dtype, HOST)
        with evaluating(module), taking(example, "the training data"):
            call(module, example, structure)
    if weight_bytes(module, dtype) > mapped.LARGE_BYTES:
        _watch_files(module)
    buffers = {*map(id, module.buffers())}
    return _converted(module, dtype, lambda each: each.to(dtype) if id(each) in buffers else each)


def weight_bytes(module: nn.Module, dtype: torch.dtype) -> int:
    return sum(tensor.numel() for tensor in dense_tensors_of(module)) * dtype.itemsize


def _watch_files(module: nn.Module) -> None:
    """Of the files that `from_pretrained` has left the parameters in."""
    storages = {each.data_ptr(): each.untyped_storage() for each in module.parameters()}
    for start, span in mapped.unchanged_files(storages).items():
        end = min(span.stop, start + storages[start].nbytes()) // mapped.PAGE * mapped.PAGE
        first = -(-start // mapped.PAGE) * mapped.PAGE  # A buffer beside it may be written to.
        if first < end:
            mapped.watch(first, end - first, storages[start])


def cast(module: nn.Module, dtype: torch.dtype, device: Device) -> None:
    """Converts the real floats to `dtype`, as `module.to` does, in the memory of `device`."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if device is HOST:
            return tensor.to(dtype)
        room = device.lease(tensor.numel(), str(dtype).removeprefix("torch."))
        return as_tensor(room).view(tensor.shape).copy_(tensor)  # type: ignore[no-any-return]

    _converted(module, dtype, convert)


def _converted(
    module: nn.Module, dtype: torch.dtype, convert: Callable[[torch.Tensor], torch.Tensor]
) -> nn.Module:
    def apply(tensor: torch.Tensor) -> torch.Tensor:
        return convert(tensor) if tensor.is_floating_point() and tensor.dtype != dtype else tensor

    return module._apply(apply)  # type: ignore[no-untyped-call, no-any-return]


def copied(module: nn.Module) -> nn.Module:
    """A deep copy. Raises `InputError` if the module cannot be copied."""
    _refuse_gradient_hooks(module)
    # Pruning and weight norm leave computed tensors on a layer, which deepcopy refuses.
    values = (value for part in module.modules() for value in vars(part).values())
    computed = (each for each in values if isinstance(each, torch.Tensor) and each.grad_fn)
    try:
        return copy.deepcopy(module, {id(each): each.detach().clone() for each in computed})
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"the model cannot be copied. {references.explain(error)}\nGive a function that makes "
            "a new one at each call."
        ) from None


def _refuse_gradient_hooks(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise InputError(
                f"model.torch: {name} has a hook on its gradient, but hetps sums gradients outside "
                "autograd, where no hook sees them. Apply a mask in forward, as "
                "torch.nn.utils.prune does, or clip with optimizer.clip_norm."
            )


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Every parameter and buffer, under the first of its names."""
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def dense_tensors_of(module: nn.Module) -> list[torch.Tensor]:
    """The initialised parameters and buffers. Raises if one is sparse or quantized."""
    made = {n: each for n, each in tensors_of(module).items() if not nn.parameter.is_lazy(each)}
    for name, tensor in made.items():
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise InputError(
                f"model.torch: {name} is sparse or quantized, and hetps sends and saves only dense "
                "tensors. Keep its indices and values as buffers, and join them in forward."
            )
    return [*made.values()]


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether a hook, or a `forward` set on the instance, may change what its class computes."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def has_hooks(module: nn.Module) -> bool:
    return has_forward_hooks(module) or bool(module._backward_hooks or module._backward_pre_hooks)


def is_sequential(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def call(module: nn.Module, inputs: Sequence[Array], structure: Structure = FLAT) -> Any:
    """Calls the module on copies of `inputs`, since a layer may work in place."""
    return invoke(module, [as_tensor(array).clone() for array in inputs], structure)


def invoke(module: nn.Module, leaves: Sequence[torch.Tensor], structure: Structure) -> Any:
    """The module's output. If the batch has nested targets, a pair of that and them."""
    arguments, keywords, targets = structure.rebuilt(leaves)
    if is_sequential(module) and (keywords or len(arguments) > 1):
        arguments, keywords = (keywords or arguments,), {}
    output = module(*arguments, **keywords)
    return output if targets is None else (output, targets)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """A context of eval mode without gradients. Afterwards each submodule has its old mode."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        with torch.no_grad():
            module.eval()
            yield
    finally:
        module.train()  # For modules that override it, such as to unmerge an adapter.
        for part, mode in modes:
            part.training = mode


@contextmanager
def taking(inputs: Sequence[Array], source: str, *also: type[Exception]) -> Iterator[None]:
    """Reports a failure of the forward pass as an `InputError` about the samples from `source`."""
    errors: tuple[type[Exception], ...] = (RuntimeError, IndexError, *also)
    try:
        yield
    except errors as error:
        shapes = ", ".join(f"{array.dtype} {array.shape[1:]}" for array in inputs)
        raise InputError(
            f"the model cannot take {source}, with samples of {shapes}. {references.explain(error)}"
        ) from None


def graph_of(tensors: Sequence[torch.Tensor]) -> Iterator[Any]:
    """Yields every node of the autograd graph that produced `tensors`."""
    pending, seen = [each.grad_fn for each in tensors], set[Any]([None])
    while pending:
        if (node := pending.pop()) not in seen and node:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
            yield node
