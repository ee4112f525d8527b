"""A model's tensors: making them the same on all ranks, and copying them to and from blocks."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch

from hetps._comm.call import Call, mismatch
from hetps._comm.communicator import Communicator
from hetps._core.devices import HOST, Array, Device, accumulator, as_tensor, dtype_named, gpu, view
from hetps._model.layout import Block, Parameter, make_blocks
from hetps.torch._buffers import FlatBuffer


def describe(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    trained = ", trained" * value.requires_grad
    return f"{dtype_name(value)} with shape {tuple(value.shape)}{trained}"


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def insist_alike(comm: Communicator, name: str, facts: Sequence[str]) -> None:
    """Raises on every rank unless all have the same `facts`. It names the first difference."""
    dispatcher = comm._dispatcher
    dispatcher.insist(Call(name), name)
    for row in zip_longest(*dispatcher.share(name, facts, list[str]), fillvalue="nothing more"):
        if len(set(row)) > 1:
            raise mismatch([Call(f"{name} with {fact}") for fact in row])


def broadcast(comm: Communicator, tensors: Iterable[torch.Tensor], root: int) -> None:
    """Overwrites the tensors with the root's, which may be on another kind of device."""
    for tensor in tensors:
        buffer = FlatBuffer([on_host := tensor.detach().cpu()], for_writing=True)
        comm.broadcast(buffer.pack(), root, out=buffer.array)
        buffer.unpack()
        tensor.detach().copy_(on_host)


class FlatParameters:
    """The parameters that are being trained, as blocks. 16-bit floats are float32 there."""

    def __init__(self, named: Mapping[str, torch.Tensor]) -> None:
        self.named = named
        dtypes = {name: dtype_named(dtype_name(each)) for name, each in named.items()}
        self.blocks = make_blocks(
            [
                Parameter(name, tuple(named[name].shape), accumulator(d))
                for name, d in dtypes.items()
            ]
        )
        self.are_rounded = any(accumulator(dtype) != dtype for dtype in dtypes.values())
        """Whether `read` may give other values than those of the last `write`."""
        self.tensors = [named[each.name] for block in self.blocks for each in block.parameters]
        first, *others = {tensor.device for tensor in self.tensors}
        self.gpu = gpu(first.index) if first.type == "cuda" and not others else None

    @property
    def device(self) -> Device:
        return self.gpu or HOST

    def views(self, flats: Sequence[Array]) -> list[torch.Tensor]:
        """A view of the blocks' buffers for each of `tensors`."""
        return [v for b, flat in zip(self.blocks, flats, strict=True) for v in _split(b, flat)]

    def read(self, device: Device) -> list[Array]:
        """The parameters' values, in new buffers on `device`."""
        flats = [device.lease(block.size, block.dtype) for block in self.blocks]
        _copy(views := self.views(flats), self.tensors)
        view(views[0])  # On a GPU, this orders CuPy's stream after PyTorch's.
        return flats

    def write(self, flats: Sequence[Array]) -> None:
        _copy(self.tensors, views := self.views(flats))
        view(views[0])


def _split(block: Block, flat: Array) -> list[torch.Tensor]:
    parts = as_tensor(flat).split_with_sizes([each.size for each in block.parameters])
    return [part.view(each.shape) for part, each in zip(parts, block.parameters, strict=True)]


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    with torch.no_grad():
        torch._foreach_copy_(targets, sources)
