"""Traces a module on the CPU with torch.export, into a graph that runs on any device."""

import contextlib
import copy
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.utils.checkpoint import CheckpointFunction

from hetps._core.errors import InputError
from hetps._formats.references import explain


def export(module: torch.nn.Module, example: Sequence[torch.Tensor]) -> Any:
    """Traces the module. Any axis of the inputs may vary in length, unless the module fixes it."""
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for tensor in example:
        shapes[tensor] = dict.fromkeys(range(tensor.ndim), torch.export.Dim.AUTO)
    try:
        with _quiet(), _plain_checkpoints(), register_module_buffer_registration_hook(_in_place):
            exported = torch.export.export(module, (*example,), dynamic_shapes=shapes, strict=False)
    except Exception as error:
        raise InputError(
            f"model.torch: {type(module).__name__} cannot be traced, and so cannot be cut. "
            f"{explain(error)}\nA Sequential needs no tracing: wrap the model or its parts in one."
        ) from None
    for part, node in _nodes(exported.graph_module):
        if "aten._assert" in str(node.target):  # Such as of the device on which it was traced.
            part.graph.erase_node(node)
        elif node.target is torch.ops.aten.view.default:
            # A `contiguous()` that did nothing on the CPU is not in the graph, but CUDA's
            # attention has other strides.
            node.target = torch.ops.aten.reshape.default
    return exported


def arguments_on(node: Node, device: torch.device) -> Any:
    """The node's arguments and keywords, with `device` wherever tracing saw the CPU."""
    arguments = node.args
    if node.target is torch.ops.higher_order.wrap_with_autocast:
        arguments = (device.type, *arguments[1:])
    return map_aggregate(
        (arguments, node.kwargs), lambda each: device if isinstance(each, torch.device) else each
    )


def subgraph_on(subgraph: GraphModule, device: torch.device) -> GraphModule:
    """A copy for `device` of a subgraph, such as a `no_grad` block or a `torch.cond` branch."""
    subgraph = copy.deepcopy(subgraph)
    for _, node in _nodes(subgraph):
        node.args, node.kwargs = arguments_on(node, device)
    for part in {part for part, _ in _nodes(subgraph)}:
        part.recompile()
    return subgraph


def _nodes(root: GraphModule) -> list[tuple[GraphModule, Node]]:
    parts = (part for part in root.modules() if isinstance(part, GraphModule))
    return [(part, node) for part in parts for node in part.graph.nodes]


def _in_place(layer: torch.nn.Module, name: str, new: torch.Tensor | None) -> Any:
    """Turns an assignment to a submodule's buffer, which torch.export drops, into a copy."""
    old = layer._buffers.get(name)
    if old is None or new is None or new is old or (old.shape, old.dtype) != (new.shape, new.dtype):
        return None
    return old.copy_(new.detach())


@contextlib.contextmanager
def _plain_checkpoints() -> Iterator[None]:
    """Inlines reentrant checkpoints, which would be traced without their gradient."""
    CheckpointFunction.apply = lambda run, _, *inputs: run(*inputs)  # type: ignore[method-assign]
    try:
        yield
    finally:
        del CheckpointFunction.apply


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences tracing, which on failure would print pages of a partial graph on every rank."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
