"""Cuts a module into units: a Sequential's children, or else the pieces of its traced graph."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.utils._pytree import tree_unflatten

from hetps._core.errors import InputError
from hetps._model.pytorch.export import arguments_on, export, subgraph_on
from hetps._model.pytorch.module import has_forward_hooks, has_hooks, is_sequential, tensors_of

OUTPUT, DEVICE = "%output", "%device"

Named = dict[str, Any]
"""Weights and state by their own names, and all other values by names that start with %."""
Slot = tuple[str, dict[str, Any], str]
"""A tensor's name, and the dict and key under which a module looks for it."""


def input_name(number: int | str) -> str:
    return f"%input{number}"


@dataclass
class Unit:
    """One step of the forward pass. `run` takes the values in `reads` and adds `writes`."""

    name: str
    label: str
    reads: list[str]
    writes: list[str]
    run: Callable[[Named], None] | None
    """None if the module's own forward pass runs it; see `by_calls`."""
    slots: list[Slot] = field(default_factory=list)
    module: torch.nn.Module | None = None
    """The submodule, if the unit is a child of a Sequential."""


class Progress(NamedTuple):
    """What a stage does around each of its units, by the unit's index."""

    seed: Callable[[int], object]
    finish: Callable[[int], object]


Run = Callable[[Mapping[int, Unit], Named, Progress], None]


def run_in_turn(units: Mapping[int, Unit], values: Named, progress: Progress) -> None:
    for index, unit in units.items():
        assert unit.run
        progress.seed(index)
        unit.run(values)
        progress.finish(index)


@dataclass
class PartitionedModule:
    """A module as a list of units, with the tensors that they use."""

    units: list[Unit]
    tensors: dict[str, torch.Tensor]
    """Every parameter, buffer and constant, under the first of its names."""
    slots: list[Slot]
    shape_output: Callable[[Any], Any] = lambda output: output
    """Restores the structure of the module's output, which tracing flattens."""
    run: Run = run_in_turn


def needs_tracing(module: torch.nn.Module) -> bool:
    """False if calling the module does no more than call its children in turn."""
    own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    return bool(own) or has_forward_hooks(module) or not is_sequential(module)


def disassemble(module: torch.nn.Module, example: Sequence[torch.Tensor]) -> PartitionedModule:
    """Cuts a module into units. `example` is the inputs to trace it with, if that is needed."""
    tensors = tensors_of(module)
    names = {id(tensor): name for name, tensor in tensors.items()}
    parts = PartitionedModule([], tensors, slots_of(module, names))
    if needs_tracing(module):
        _trace(parts, module, names, example)
    else:
        parts.units = list(_children(module, names, len(example)))
    return parts


def slots_of(module: torch.nn.Module, names: dict[int, str]) -> list[Slot]:
    return [
        (names[id(tensor)], held, key)
        for part in module.modules()
        for held in (part._parameters, part._buffers)
        for key, tensor in held.items()
        if tensor is not None
    ]


def _in_best_format(value: Any, child: torch.nn.Module) -> Any:
    """Gives CPU images the channels-last format for the layers that it makes much faster.

    Any other layer gets them contiguous: it may call `view`, or draw random numbers in memory
    order.
    """
    kind = type(child)
    if not isinstance(value, torch.Tensor) or value.ndim != 4 or not value.is_cpu:
        return value
    if kind in (torch.nn.Conv2d, torch.nn.MaxPool2d) and not child._forward_hooks:
        return value.to(memory_format=torch.channels_last)
    return value if kind is torch.nn.ReLU else value.contiguous()


def _call(child: Any, sources: list[str], target: str, values: Named) -> None:
    given = tuple(_in_best_format(values[source], child) for source in sources)
    values[target] = result = child(given[0] if len(given) == 1 else given)
    if _is_plain_pool(child) and result.requires_grad and result.ndim == 4 and result.is_cpu:
        result.register_hook(_channels_last)  # Or PyTorch would convert the pool's larger input.


def _channels_last(grad: torch.Tensor | None) -> torch.Tensor | None:
    return None if grad is None else grad.contiguous(memory_format=torch.channels_last)


def _is_plain_pool(child: Any) -> bool:
    return type(child) is torch.nn.MaxPool2d and not child.return_indices and not has_hooks(child)


def pooling_first(units: dict[int, Unit]) -> dict[int, Unit]:
    """Swaps each ReLU with a max-pool after it: the same bits, from a fraction of the ReLUs."""
    units = dict(units)
    for (first, relu), (second, pool) in itertools.pairwise([*units.items()]):
        is_plain_relu = type(relu.module) is torch.nn.ReLU and not has_hooks(relu.module)
        if is_plain_relu and _is_plain_pool(pool.module):
            for index, unit, child in ((first, relu, pool.module), (second, pool, relu.module)):
                units[index] = replace(unit, run=partial(_call, child, unit.reads, unit.writes[0]))
    return units


def _children(module: torch.nn.Module, names: dict[int, str], inputs: int) -> Iterator[Unit]:
    # Not named_children, which lists a module that is used twice only once.
    children = [(name, child) for name, child in module._modules.items() if child is not None]
    sources = [input_name(number) for number in range(inputs)]
    for number, (name, child) in enumerate(children, 1):
        target, slots = OUTPUT if number == len(children) else f"%{number}", slots_of(child, names)
        reads, run = sources + [slot[0] for slot in slots], partial(_call, child, sources, target)
        yield Unit(name, type(child).__name__, reads, [target], run, slots, child)
        sources = [target]


def _trace(
    parts: PartitionedModule, module: torch.nn.Module, names: dict[int, str], example: Sequence[Any]
) -> None:
    """Adds a unit to `parts` for each run of traced nodes that are in the same submodule."""
    exported = export(module, example)
    nodes = list(exported.graph.nodes)
    named: dict[Node, str] = {node: f"%{node.name}" for node in nodes} | {nodes[-1]: OUTPUT}
    every = dict(module.named_parameters(remove_duplicate=False))
    every |= dict(module.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
    inputs: list[Node] = []
    for node, role in zip(nodes, exported.graph_signature.input_specs, strict=False):
        if role.kind is InputKind.USER_INPUT:
            named[node] = input_name(len(inputs))
            inputs.append(node)
        elif role.target in every:
            named[node] = names[id(every[role.target])]
        else:
            named[node] = role.target
            parts.tensors[role.target] = exported.constants[role.target].detach()

    graph, layout = exported.graph_module, exported.call_spec.out_spec
    steps = [node for node in nodes if node.op != "placeholder"]
    for node in (node for node in steps if node.op == "get_attr"):
        node.meta["on"] = cache(partial(subgraph_on, graph.get_submodule(node.target)))
    for (name, label), group in itertools.groupby(_with_owners(steps), lambda pair: pair[0]):
        part = [node for _, node in group]
        writes = [named[node] for node in part]
        reads = [named[source] for node in part for source in node.all_input_nodes]
        checked = [] if parts.units else inputs
        reads = [read for read in reads + [named[node] for node in checked] if read not in writes]
        parts.units.append(Unit(name, label, reads, writes, partial(_run, part, named, checked)))
    parts.shape_output = lambda flat: tree_unflatten(flat, layout)


def _with_owners(nodes: list[Node]) -> Iterator[tuple[tuple[str, str], Node]]:
    """Yields each node after the path and class of the innermost module that it is in."""
    owner = ("", "")
    for node in nodes:
        if node.op == "call_function" and (stack := node.meta.get("nn_module_stack")):
            path, kind = list(stack.values())[-1]
            owner = (path, str(kind).rpartition(".")[2])
        yield owner, node


def _run(nodes: list[Node], named: dict[Node, str], inputs: list[Node], values: Named) -> None:
    """Interprets graph nodes, after checking that `inputs` have shapes that the trace allows."""

    def find(node: Node) -> Any:
        return values[named[node]]

    for node in inputs:
        traced, given = node.meta["val"].shape, tuple(find(node).shape)
        if any(isinstance(a, int) and a != b for a, b in zip(traced, given, strict=False)):
            fixed = ", ".join(str(n) if isinstance(n, int) else "any" for n in traced)
            raise InputError(
                f"traced, the model takes only the shape ({fixed}), not {given}. Pad the samples, "
                "or wrap the model in a Sequential, which needs no tracing."
            )
    for node in nodes:
        arguments: Any = torch.fx.node.map_arg(arguments_on(node, values[DEVICE]), find)
        if callable(node.target):
            values[named[node]] = node.target(*arguments[0], **arguments[1])
        elif node.op == "get_attr":
            values[named[node]] = node.meta["on"](values[DEVICE])
        else:
            values[named[node]] = list(arguments[0][0])
