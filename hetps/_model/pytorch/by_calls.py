"""Runs one stage's calls of an untraced module, by running the module's own forward pass.

    stage 0   embedding  block 0  block 1 | stop
    stage 1   ~~~~~~~~~  ~~~~~~~  ======= | block 2  block 3  head  loss

A call of an earlier stage is not made again. It returns its real result if something here needs
that (=), and else NaN of the same shape (~). So all glue runs as written, with any control flow,
and draws the same random numbers on every stage.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import TreeSpec, tree_flatten, treespec_dumps

from hetps._core.errors import InputError
from hetps._data.structure import Structure, tree_spec
from hetps._model.pytorch.calls import Call, call_name, intercepting, opaque_parts
from hetps._model.pytorch.criterion import own_loss
from hetps._model.pytorch.module import invoke, tensors_of
from hetps._model.pytorch.stage import bound
from hetps._model.pytorch.units import (
    DEVICE,
    OUTPUT,
    Named,
    PartitionedModule,
    Progress,
    Unit,
    input_name,
    slots_of,
)

_FORMS = "%forms"
"""JSON of the nesting, shapes and dtypes of the inputs and of every result so far."""


class _Stop(BaseException):
    """Leaves the forward pass at the end of a stage. No `except Exception` of the model sees it."""


def by_calls(
    module: nn.Module,
    calls: Sequence[Call],
    structure: Structure,
    dtype: torch.dtype,
    keeps_only_loss: bool,
) -> PartitionedModule:
    """A unit for each call. With `keeps_only_loss`, training drops the rest of the output."""
    tensors, parts = tensors_of(module), opaque_parts(module)
    slots = slots_of(module, {id(tensor): name for name, tensor in tensors.items()})
    units: list[Unit] = []
    for call in calls:
        reads, writes = {*call.reads}, [OUTPUT if call is calls[-1] else call.name]
        units.append(
            Unit(
                call.path,
                type(parts.get(call.path, module)).__name__,
                [*call.reads, *[_FORMS] * bool(units)],
                [*writes, *[_FORMS] * (not units)],
                None,
                [slot for slot in slots if slot[0] in reads],
            )
        )
    partitioned = PartitionedModule(units, tensors, slots, lambda output: _unflattened(*output))
    partitioned.run = _Replayer(module, calls, partitioned, structure, dtype, keeps_only_loss)
    return partitioned


class _Replayer:
    """Runs consecutive units of a module that is cut by its calls."""

    def __init__(
        self,
        module: nn.Module,
        calls: Sequence[Call],
        partitioned: PartitionedModule,
        structure: Structure,
        dtype: torch.dtype,
        keeps_only_loss: bool,
    ) -> None:
        self.module, self.calls, self.structure = module, calls, structure
        self.parts, self.keeps_only_loss = opaque_parts(module), keeps_only_loss
        self.numbers = {call.name: number for number, call in enumerate(calls)}
        self._slots = partitioned.slots
        self._forms = {
            name: (each.shape, dtype if each.is_floating_point() else each.dtype)
            for name, each in partitioned.tensors.items()
        }
        self._absent: dict[torch.device, Named] = {}

    def __call__(self, units: Mapping[int, Unit], values: Named, progress: Progress) -> None:
        own = {slot[0] for unit in units.values() for slot in unit.slots}
        others = [slot for slot in self._slots if slot[0] not in own]
        with bound(others, self._placeholders(values[DEVICE])):
            _Pass(self, range(min(units), max(units) + 1), values, progress).run()

    def _placeholders(self, device: torch.device) -> Named:
        """For the weights of other stages. They take no memory, but glue may ask their device."""
        if device not in self._absent:
            self._absent[device] = {
                name: _unknown((), dtype, device).expand(shape)
                for name, (shape, dtype) in self._forms.items()
            }
        return self._absent[device]


class _Pass:
    """One forward pass through a stage.

    The value of a call is a dict of results by name: its own, or if the pass left the call out, as
    layer drop does, those that it would have read.
    """

    def __init__(self, model: _Replayer, stage: range, values: Named, progress: Progress) -> None:
        self._model, self._stage, self._values, self._progress = model, stage, values, progress
        self._next, self._last = stage.start, len(model.calls) - 1
        self._known: dict[str, list[Any]] = {}
        for name in list(values):
            self._known |= self._results_in(name)
        if _FORMS in values:
            self._forms: dict[str, Any] = json.loads(values[_FORMS])
        else:
            self._forms = {name: _form(leaves[0])[1] for name, leaves in self._known.items()}

    def _results_in(self, name: str) -> dict[str, list[Any]]:
        if name in self._model.numbers:
            return dict(self._values[name])
        return {name: [self._values[name]]} if name.startswith(input_name("")) else {}

    def run(self) -> None:
        model, names = self._model, (n for n in self._forms if n.startswith(input_name("")))
        inputs = [*map(self._earlier, list(names))]
        self._progress.seed(-1)
        with suppress(_Stop), intercepting(model.parts, self._call):
            output = invoke(model.module, inputs, model.structure)
            self._skip_to(min(self._stage.stop, self._last))
            if self._last in self._stage:
                if model.keeps_only_loss and model.module.training:
                    output = {"loss": own_loss(output)}
                leaves, spec = tree_flatten(output)
                plain = [leaf if _is_plain(leaf) else None for leaf in leaves]  # Such as a cache.
                self._values[OUTPUT] = (plain, _spec_text(spec))
                self._progress.finish(self._last)
        self._values[_FORMS] = json.dumps(self._forms)

    def _call(self, path: str, turn: int, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name, stage = call_name(path, turn), self._stage
        number = self._model.numbers.get(name, -1)
        if 0 <= number < stage.start and name in self._forms:
            result = self._earlier(name)
        elif number < self._next:
            raise InputError(
                f"the model called {path} at another point than it did at the start, so the cuts "
                "do not hold. Call its submodules in one order; a pass may leave some out."
            )
        else:
            self._skip_to(min(number, stage.stop))
            if number not in stage:
                raise _Stop
            self._progress.seed(number)
            result, self._next = call(*args, **kwargs), number + 1
            if number != self._last:
                leaves, self._forms[name] = _form(result)
                self._finish(number, {name: leaves})
                if self._next == stage.stop:
                    raise _Stop
        self._progress.seed(-2 - number)
        return result

    def _skip_to(self, stop: int) -> None:
        for number in range(self._next, stop):
            reads = self._model.calls[number].reads
            self._finish(number, {k: v for n in reads for k, v in self._results_in(n).items()})
        self._next = max(self._next, stop)

    def _finish(self, number: int, results: dict[str, list[Any]]) -> None:
        self._values[self._model.calls[number].name] = results
        self._progress.finish(number)

    def _earlier(self, name: str) -> Any:
        spec, forms = self._forms[name]
        if name in self._known:
            # Glue may work in place, and a later stage will do that work again.
            leaves = [
                each.clone() if isinstance(each, torch.Tensor) else each
                for each in self._known[name]
            ]
        else:
            device = self._values[DEVICE]
            leaves = [
                _unknown(form[0], getattr(torch, form[1]), device) if type(form) is list else form
                for form in forms
            ]
        return _unflattened(leaves, spec)


def _is_plain(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, torch.Tensor | bool | int | float | str)


def _form(result: Any) -> tuple[list[Any], list[Any]]:
    """A result's leaves, and all that a placeholder needs to know of it."""
    leaves, spec = tree_flatten(result)
    forms = [
        [list(each.shape), str(each.dtype).removeprefix("torch.")]
        if isinstance(each, torch.Tensor)
        else each
        if _is_plain(each)
        else None
        for each in leaves
    ]
    return leaves, [_spec_text(spec), forms]


def _unknown(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    filling = torch.nan if dtype.is_floating_point or dtype.is_complex else 0
    return torch.full(shape, filling, dtype=dtype, device=device)


def _unflattened(leaves: Sequence[Any], spec: str) -> Any:
    return tree_spec(spec).unflatten(leaves) if spec else leaves[0]


def _spec_text(spec: TreeSpec) -> str:
    try:
        return "" if spec.is_leaf() else treespec_dumps(spec)
    except (NotImplementedError, ValueError):
        raise InputError(
            f"the model cannot be cut, since a layer returns a {spec.type.__name__}; return "
            "tensors in plain tuples, lists or dicts."
        ) from None
