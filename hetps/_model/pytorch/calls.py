"""Finds where a module can be cut without tracing it: between the calls of its repeated blocks.

The blocks, and the submodules beside them such as an embedding or a head, stay opaque. Whatever
their parents do between two calls is *glue*. A trial pass follows the tensors through the glue, to
learn which earlier results each call needs. `by_calls` then runs the calls of one stage.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from hetps._model.pytorch.criterion import tensors_in
from hetps._model.pytorch.module import tensors_of

# Functions that give no tensor, and read none of the values of theirs.
_ON_SHAPES = {"__get__", "__set__", "__len__", "__hash__", "size", "dim", "ndimension", "numel"}
_ON_SHAPES |= {"nelement", "stride", "element_size", "type", "is_contiguous", "is_floating_point"}
_ON_SHAPES |= {"is_complex", "get_device", "register_hook", "retain_grad"}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


class Call(NamedTuple):
    """One call of a submodule in the forward pass. The last also stands for the glue after it."""

    path: str
    turn: int
    """How often the submodule has been called before in this pass."""
    reads: list[str]
    """The names of the inputs, earlier calls and weights that it needs."""

    @property
    def name(self) -> str:
        return call_name(self.path, self.turn)


def call_name(path: str, turn: int) -> str:
    return f"%{path}#{turn}"


def has_repeated_block(module: nn.Module) -> bool:
    return any(map(_is_repeated, module.modules()))


def _is_repeated(module: nn.Module) -> bool:
    kinds = Counter(type(child) for child in module.children() if tensors_of(child))
    return isinstance(module, nn.ModuleList | nn.Sequential) and max(kinds.values(), default=0) > 1


def opaque_parts(module: nn.Module) -> dict[str, nn.Module]:
    """By path, the submodules that run whole, on one stage."""
    parts: dict[nn.Module, str] = {}

    def visit(parent: nn.Module, prefix: str) -> None:
        for name, child in parent.named_children():
            holds_blocks = not _is_repeated(parent) and has_repeated_block(child)
            if holds_blocks or isinstance(child, _CONTAINERS):
                visit(child, f"{prefix}{name}.")
            elif tensors_of(child):  # Any other, such as a dropout, is glue.
                parts.setdefault(child, prefix + name)

    visit(module, "")
    return {path: part for part, path in parts.items()}


@contextmanager
def intercepting(
    parts: Mapping[str, nn.Module], handle: Callable[[str, int, Any, Any, Any], Any]
) -> Iterator[None]:
    """Has `handle(path, turn, call, args, kwargs)` make each call of a part from the glue."""
    turns: Counter[str] = Counter()
    is_inside = False

    def intercept(path: str, call: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if is_inside:
            return call(*args, **kwargs)
        turns[path], is_inside = turns[path] + 1, True
        try:
            return handle(path, turns[path] - 1, call, args, kwargs)
        finally:
            is_inside = False

    for path, part in parts.items():  # Outside the hooks, which a skipped call must not run.
        vars(part)["_call_impl"] = partial(intercept, path, part._call_impl)
    try:
        yield
    finally:
        for part in parts.values():
            del vars(part)["_call_impl"]


def record(
    module: nn.Module, inputs: Mapping[str, torch.Tensor], forward: Callable[[], Any]
) -> list[Call]:
    """The calls that `forward` makes, which runs the module on the named `inputs`."""
    parts, flow = opaque_parts(module), _DataFlow(tensors_of(module), inputs)
    calls: list[Call] = []

    def handle(path: str, turn: int, call: Any, args: Any, kwargs: Any) -> Any:
        reads = flow.sources((args, kwargs)) | flow.needed_by_glue
        with flow.opaque() as used:
            # A copy, or an argument that comes back as it is would pass for this call's result.
            result = tree_map_only(torch.Tensor, torch.clone, call(*args, **kwargs))
        own = {flow.weights[id(each)] for each in tensors_of(parts[path]).values()}
        calls.append(Call(path, turn, sorted(reads | used | own)))
        flow.mark(result, {calls[-1].name})
        return result

    with torch.no_grad(), intercepting(parts, handle), flow:
        output = forward()
    last = calls.pop() if calls else Call("", 0, [])
    reads = {*last.reads, *flow.sources(output), *flow.needed_by_glue} - {last.name}
    return [*calls, last._replace(reads=sorted(reads))]


def merged(first: Sequence[Call], second: Sequence[Call]) -> list[Call]:
    """The calls of two passes in one order, such as in training and in eval mode."""
    calls, place = list(first), 0
    for call in second:
        names = [each.name for each in calls]
        if call.name in names:
            place = names.index(call.name)
            calls[place] = call._replace(reads=sorted({*call.reads, *calls[place].reads}))
        else:
            calls.insert(place, call)
        place += 1
    # The glue after a pass's last call runs with the last of all, whichever that is.
    reads = {name for end in (first[-1], second[-1]) for name in (end.name, *end.reads)}
    calls[-1] = calls[-1]._replace(reads=sorted({*calls[-1].reads, *reads} - {calls[-1].name}))
    return calls


class _DataFlow(TorchFunctionMode):
    """Tracks which inputs and calls each tensor of the glue was computed from."""

    def __init__(
        self, weights: Mapping[str, torch.Tensor], inputs: Mapping[str, torch.Tensor]
    ) -> None:
        super().__init__()
        self.weights = {id(tensor): name for name, tensor in weights.items()}
        # By storage, which views share. The tensor is kept, so that no other gets the same one.
        self._sources: dict[int, tuple[set[str], torch.Tensor]] = {}
        self._used: set[str] | None = None
        self.needed_by_glue = {n for n, each in inputs.items() if not each.is_floating_point()}
        """What every later stage needs to run the glue so far: its weights, and its decisions.

        Masks and positions are among them from the start, since they are small.
        """
        for name, tensor in inputs.items():
            self.mark(tensor, {name})

    def sources(self, value: Any) -> set[str]:
        found: set[str] = set()
        for tensor in tensors_in(value):
            if id(tensor) in self.weights:
                self.needed_by_glue.add(self.weights[id(tensor)])
            found |= self._sources.get(_storage(tensor), (found,))[0]
        return found

    def mark(self, value: Any, sources: set[str]) -> None:
        for tensor in tensors_in(value):
            self._sources[_storage(tensor)] = sources, tensor

    @contextmanager
    def opaque(self) -> Iterator[set[str]]:
        """Within a call, it only collects the weights that are used."""
        self._used = set()
        yield self._used
        self._used = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        made = args[0] if name == "__setitem__" else result
        if not tensors_in(made) and name in _ON_SHAPES:
            return result
        if self._used is not None:
            given = map(id, tensors_in((args, kwargs)))
            self._used |= {self.weights[each] for each in given if each in self.weights}
        elif tensors_in(made):
            self.mark(made, self.sources((args, kwargs)))
        else:  # Such as `item`, on which Python may branch.
            self.needed_by_glue |= self.sources((args, kwargs))
        return result


def _storage(tensor: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return int(tensor.untyped_storage()._cdata)
