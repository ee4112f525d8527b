"""The state that outlives an attempt, in two forms: by block on a rank, and by name on the disk.

A *slot* is one kind of array in the shape of the weights, such as "optimizer mean". By name, its
part for one parameter is "optimizer mean/0.weight", however the model was cut, split and sharded.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple, Self

from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import Allocate, Channel
from hetps._core.devices import Array, Device, to_host
from hetps._model.interface import Weights
from hetps._model.layout import Block, Parameter
from hetps._model.memory.loss_scaling import LossScale, LossScaleState
from hetps._model.optimizers import Optimizer
from hetps._sync.compression import CODEC, RESIDUAL, Compressor
from hetps._sync.hooks import Hook
from hetps._sync.replica import Past
from hetps._sync.updates import UpdateRule
from hetps._train.commands import TRAIN_STATE
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.plan.layout import RankLayout

WEIGHTS, STATE, OPTIMIZER, PAST, HOOK = "weights", "state/", "optimizer ", "past ", "hook "
TORCH_OPTIM = "torch.optim "
"""Starts the names of a PyTorch optimizer's state, which may have any shape."""


class Counters(NamedTuple):
    """The part of a worker's state that is not arrays. It is stored in the manifest."""

    steps: int = 0
    """How many steps the optimizer has taken."""
    scaling: LossScaleState | None = None
    skipped: Mapping[str, int] = {}
    """In how many of the steps each parameter had no gradient."""

    @classmethod
    def of(cls, optimizers: Iterable[Optimizer], scale: LossScale | None) -> "Counters":
        parts = (cls(each.steps, None, each.skipped) for each in optimizers)
        return reduce(cls.joined, parts, cls(0, scale.state if scale else None))

    def joined(self, other: "Counters") -> "Counters":
        """Merges the counters of two parts of a worker. The larger count is the up-to-date one."""
        skipped = dict(Counter(self.skipped) | Counter(other.skipped))
        return Counters(max(self.steps, other.steps), self.scaling or other.scaling, skipped)


_Inventory = tuple[list[tuple[int, str]], list[str], Counters]


@dataclass
class LocalStateDict:
    """The state of one rank, or of one worker, laid out by block."""

    blocks: dict[int, dict[str, Array]] = field(default_factory=lambda: defaultdict(dict))
    """By block and slot. Of a slot that is sharded across ranks, a rank has only its segment."""
    state: dict[str, Array] = field(default_factory=dict)
    """Buffers and frozen parameters, and the state of hooks and optimizers that is not flat."""
    counters: Counters = field(default_factory=Counters)

    def take(self, block: Block, prefix: str) -> dict[str, Array]:
        """Removes a block's slots that start with `prefix`, and returns them without it."""
        slots = self.blocks[block.index]
        wanted = [slot for slot in slots if slot.startswith(prefix)]
        return {slot.removeprefix(prefix): slots.pop(slot) for slot in wanted}

    def add(self, block: int, prefix: str, arrays: Mapping[str, Array]) -> None:
        self.blocks[block] |= {prefix + name: values for name, values in arrays.items()}

    def take_past(self, block: Block) -> Past:
        slots = ((slot.split(), values) for slot, values in self.take(block, PAST).items())
        return {(kind, int(first), int(last)): values for (kind, first, last), values in slots}

    def add_past(self, block: int, past: Past) -> None:
        self.add(block, PAST, {"{} {} {}".format(*key): to_host(v) for key, v in past.items()})

    def add_optimizer(
        self, block: int, optimizer: Optimizer, copy: Callable[[Array], Array] = lambda each: each
    ) -> None:
        self.add(block, OPTIMIZER, {slot: copy(each) for slot, each in optimizer.state.items()})
        for (key, name), values in optimizer.by_parameter().items():
            self.state[f"{TORCH_OPTIM}{key}/{name}"] = copy(values)

    def optimizer(
        self, updates: UpdateRule, block: Block, device: Device, span: slice | None = None
    ) -> Optimizer:
        """A new optimizer for a block or a `span` of it, which takes over the saved state."""
        optimizer, skipped = updates.optimizer(block, span), self.counters.skipped
        optimizer.skipped.update({n: skipped[n] for n in block.unsharded_names & skipped.keys()})
        optimizer.state = {n: device.put(each) for n, each in self.take(block, OPTIMIZER).items()}
        optimizer.steps = self.counters.steps
        for stored in _by_parameter(TORCH_OPTIM, self.state, block.whole_within(span)):
            key, _, name = stored.removeprefix(TORCH_OPTIM).partition("/")
            optimizer.inherited[key, name] = self.state.pop(stored)
        return optimizer

    def add_compressor(self, block: int, compressor: Compressor) -> None:
        if compressor.residual is not None:  # It is replaced, and never changed.
            self.blocks[block][RESIDUAL] = to_host(compressor.residual)
        self.state |= compressor.codec_state()

    def compressor(self, plan: ExecutionPlan, block: Block, device: Device) -> Compressor | None:
        """A new compressor for a block, which takes over the saved state."""
        residual = self.blocks[block.index].pop(RESIDUAL, None)
        own = {key: self.state.pop(key) for key in _by_parameter(CODEC, self.state, block.names)}
        if compressor := plan.compressor(block, device):
            compressor.load(residual, own)
        return compressor

    def loss_scale(self, plan: ExecutionPlan, worker: int) -> LossScale:
        dynamic, start = plan.job.model.dtype == "float16", plan.attempt.start[worker]
        return LossScale(plan.rule.delay, dynamic, start, self.counters.scaling)

    def hooks(self, plan: ExecutionPlan, block: Block, device: Device) -> dict[str, Hook]:
        hooks, state = plan.hooks(), self.take(block, HOOK)
        for hook in hooks.values():
            hook.load(state, device)
        return hooks

    def add_segment(
        self, block: Block, span: slice, slot: str, values: Array, allocate: Allocate
    ) -> None:
        """Puts one rank's part of a slot in its place. A hook's other state stays its shard's."""
        if (values.shape, values.dtype) != ((span.stop - span.start,), block.dtype):
            self.state[f"{slot}/{_shard_name(block, span)}"] = values
            return
        slots = self.blocks[block.index]
        if slot not in slots:
            slots[slot] = allocate((block.size,), block.dtype)
        slots[slot][span] = values

    def send(self, transport: Transport, peer: int) -> None:
        slots = [(block, slot) for block, slots in self.blocks.items() for slot in slots]
        arrays = (*(self.blocks[block][slot] for block, slot in slots), *self.state.values())
        inventory = (slots, list(self.state), self.counters)
        Channel(transport, peer, TRAIN_STATE).send(inventory, *arrays)

    @classmethod
    async def receive(cls, transport: Transport, peer: int, allocate: Allocate) -> Self:
        channel: Channel[_Inventory] = Channel(transport, peer, TRAIN_STATE, 0, _Inventory)
        (slots, names, counters), arrays = await channel.receive(allocate)
        state = dict(zip(names, arrays[len(slots) :], strict=True))
        local_state = cls(state=state, counters=counters)
        for (block, slot), values in zip(slots, arrays, strict=False):
            local_state.blocks[block][slot] = values
        return local_state

    def by_name(self, layout: RankLayout, device: Device | None = None) -> dict[str, Array]:
        """A whole worker's arrays, named as on the disk. Split weights are joined on `device`."""
        slots: defaultdict[str, dict[str, Array]] = defaultdict(dict)
        for block, held in self.blocks.items():
            for slot, flat in held.items():
                slots[slot] |= layout.blocks[block].views(flat)
        named = {STATE + name: values for name, values in self.state.items()}
        for slot, shards in slots.items():
            named |= {f"{slot}/{n}": each for n, each in layout.unsharded(shards, device).items()}
        return named


@dataclass(frozen=True)
class FullStateDict:
    """The state of a whole run by parameter name, from which any layout can resume."""

    weights: Mapping[str, Array]
    workers: Sequence[Mapping[str, Array]]
    counters: Sequence[Counters]

    def for_worker(
        self, plan: ExecutionPlan, worker: int, blocks: Iterable[Block], state: Iterable[Parameter]
    ) -> LocalStateDict:
        """A worker's state. Workers beyond the earlier number copy the old ones in turn."""
        after, old = plan.attempt.after, worker % len(self.workers)
        assert after
        # Where there is only one optimizer, it is filed as worker 0's.
        stepper = 0 if after.rule.combined or plan.rule.combined else old
        counters = self.counters[stepper]._replace(scaling=self.counters[old].scaling)
        local_state, own = LocalStateDict(counters=counters), self.workers[old]
        for block in blocks:
            slots = local_state.blocks[block.index]
            slots |= _slots(plan.layout, block, self.workers[stepper], OPTIMIZER)
            slots |= _slots(plan.layout, block, own, PAST) if plan.attempt.seamless else {}
            slots |= _slots(plan.layout, block, own, RESIDUAL) if worker == old else {}
            local_state.state |= self._state(TORCH_OPTIM, stepper, block.whole_within(None))
            local_state.state |= self._state(CODEC, old, block.names)
        for name in (part.name for part in state):
            if STATE + name in own or name in self.weights:
                frozen = STATE + name not in own
                local_state.state[name] = self.weights[name] if frozen else own[STATE + name]
        return local_state

    def _state(self, prefix: str, worker: int, names: Container[str]) -> dict[str, Array]:
        filed = self.workers[worker]
        return {key.removeprefix(STATE): filed[key] for key in _by_parameter(prefix, filed, names)}

    def weights_of(self, layout: RankLayout, block: Block) -> Array:
        return layout.flattened(block, ((n, self.weights[n]) for n in block.unsharded_names))

    def for_shard(self, layout: RankLayout, block: Block, span: slice) -> dict[str, Array]:
        """The slots of a server shard's hooks. A new shard copies what the first had unsharded."""
        filed, by_shard = self.workers[0], defaultdict[str, dict[str, Array]](dict)
        for key in sorted(key for key in filed if key.startswith(STATE + HOOK)):
            slot, _, shard = key.removeprefix(STATE).partition("/")
            by_shard[shard][slot] = filed[key]
        own = by_shard.get(_shard_name(block, span)) or by_shard[min(by_shard, default="")]
        whole = _slots(layout, block, filed, HOOK)
        return {slot: flat[span].copy() for slot, flat in whole.items()} | own

    def for_rank(self, plan: ExecutionPlan, rank: int) -> LocalStateDict:
        """What a rank resumes from, with the weights of the blocks that it holds."""
        layout, serves = plan.layout, rank in plan.layout.servers
        if serves:
            local_state = LocalStateDict(counters=self.counters[0])
        else:
            role = layout.stages[rank]
            local_state = self.for_worker(plan, role.worker, role.blocks, role.state)
        for block in layout.blocks if serves else role.blocks:
            if span := layout.stepped_by(rank, block.index):
                slots, weights = local_state.blocks[block.index], self.weights_of(layout, block)
                slots[WEIGHTS] = weights[span].copy() if serves else weights
                if serves and plan.rule.combined:
                    slots |= _slots(layout, block, self.workers[0], OPTIMIZER)
                elif serves:
                    slots |= self.for_shard(layout, block, span)
            if plan.rule.combined:  # The one optimizer's state is sharded across those who step.
                whole = local_state.take(block, OPTIMIZER)
                own = {name: flat[span].copy() for name, flat in whole.items() if span}
                local_state.add(block.index, OPTIMIZER, own)
                stepped = block.whole_within(span) if span else {}
                for key in _by_parameter(
                    TORCH_OPTIM, local_state.state, block.names - stepped.keys()
                ):
                    del local_state.state[key]
                local_state.state |= self._state(TORCH_OPTIM, 0, stepped) if serves else {}
        return local_state


def _by_parameter(prefix: str, keys: Iterable[str], names: Container[str]) -> list[str]:
    """Those of `keys`, in a state dict or on the disk, that hold such state of these parameters."""
    parts = ((key, key.removeprefix(STATE).partition("/")) for key in keys)
    return [key for key, (slot, _, name) in parts if slot.startswith(prefix) and name in names]


def _shard_name(block: Block, span: slice) -> str:
    return f"{span.start} {span.stop} {block.parameters[0].name}"


def _slots(layout: RankLayout, block: Block, named: Weights, prefix: str) -> dict[str, Array]:
    """A block's flat buffer for each slot in `named` that starts with `prefix`."""
    names, keys = block.unsharded_names, (k.partition("/") for k in named if k.startswith(prefix))
    slots = sorted({slot for slot, _, name in keys if name in names})
    return {s: layout.flattened(block, ((n, named[f"{s}/{n}"]) for n in names)) for s in slots}


def hook_slots(hooks: Mapping[str, Hook]) -> dict[str, Array]:
    return {HOOK + name: each for hook in hooks.values() for name, each in hook.state().items()}
