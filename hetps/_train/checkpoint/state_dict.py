"""What outlives a leg, in two forms: by block on a rank, and by name between legs.

A slot is one kind of array in the shape of the weights, such as "optimizer mean". By name, its
part for one parameter is "optimizer mean/0.weight", whatever the cuts, tiles and shards were.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import Allocate, Channel
from hetps._core.devices import Array, Device
from hetps._model.layout import Block, Parameter
from hetps._model.memory.loss_scaling import LossScale, LossScaleState
from hetps._model.optimizers import Optimizer
from hetps._sync.hooks import Hook
from hetps._train.commands import TRAIN_STATE
from hetps._train.plan.execution import ExecutionPlan

WEIGHTS, STATE, OPTIMIZER, PAST, HOOK = "weights", "state/", "optimizer ", "past ", "hook "


class Counters(NamedTuple):
    steps: int = 0
    """The optimizer's."""
    scaling: LossScaleState | None = None
    skipped: Mapping[str, int] = {}
    """In how many of the steps each parameter had no gradient."""

    @classmethod
    def of(cls, optimizers: Iterable[Optimizer], scaling: LossScaleState | None) -> "Counters":
        parts = (cls(each.steps, None, each.skipped) for each in optimizers)
        return reduce(cls.joined, parts, cls(0, scaling))

    def joined(self, other: "Counters") -> "Counters":
        """Of two parts of a worker. One that does not step has counts that are out of date."""
        skipped = dict(Counter(self.skipped) | Counter(other.skipped))
        return Counters(max(self.steps, other.steps), self.scaling or other.scaling, skipped)


_Inventory = tuple[list[tuple[int, str]], list[str], Counters]


@dataclass
class LocalStateDict:
    blocks: dict[int, dict[str, Array]] = field(default_factory=lambda: defaultdict(dict))
    """By block and slot. Of what is shared out, a rank has only its segment."""
    state: dict[str, Array] = field(default_factory=dict)
    counters: Counters = field(default_factory=Counters)

    def take(self, block: Block, prefix: str) -> dict[str, Array]:
        slots = self.blocks[block.index]
        wanted = [slot for slot in slots if slot.startswith(prefix)]
        return {slot.removeprefix(prefix): slots.pop(slot) for slot in wanted}

    def add(self, block: int, prefix: str, arrays: Mapping[str, Array]) -> None:
        self.blocks[block] |= {prefix + name: values for name, values in arrays.items()}

    def optimizer(
        self, plan: ExecutionPlan, block: Block, device: Device, span: slice | None = None
    ) -> Optimizer:
        optimizer, skipped = plan.updates.optimizer(block, span), self.counters.skipped
        optimizer.skipped.update(
            {name: skipped[name] for name in block.unsharded_names & skipped.keys()}
        )
        optimizer.state = {n: device.put(each) for n, each in self.take(block, OPTIMIZER).items()}
        optimizer.steps = self.counters.steps
        return optimizer

    def loss_scale(self, plan: ExecutionPlan, worker: int) -> LossScale:
        dynamic, start = plan.job.model.dtype == "float16", plan.attempt.start[worker]
        return LossScale(plan.rule.delay, dynamic, start, self.counters.scaling)

    def hooks(self, plan: ExecutionPlan, block: Block, device: Device) -> dict[str, Hook]:
        hooks, state = plan.hooks(), self.take(block, HOOK)
        for hook in hooks.values():
            hook.load(state, device)
        return hooks

    def add_hooks(self, block: int, hooks: Mapping[str, Hook]) -> None:
        for hook in hooks.values():
            self.add(block, HOOK, hook.state())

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
    async def receive(cls, transport: Transport, peer: int, allocate: Allocate) -> "LocalStateDict":
        channel: Channel[_Inventory] = Channel(transport, peer, TRAIN_STATE, 0, _Inventory)
        (slots, names, counters), arrays = await channel.receive(allocate)
        local_state = cls(
            state=dict(zip(names, arrays[len(slots) :], strict=True)), counters=counters
        )
        for (block, slot), values in zip(slots, arrays, strict=False):
            local_state.blocks[block][slot] = values
        return local_state

    def by_name(self, plan: ExecutionPlan, room: Device | None = None) -> dict[str, Array]:
        """They must be a whole worker's."""
        slots: defaultdict[str, dict[str, Array]] = defaultdict(dict)
        for block, held in self.blocks.items():
            for slot, flat in held.items():
                slots[slot] |= plan.layout.blocks[block].views(flat)
        named = {STATE + name: values for name, values in self.state.items()}
        for slot, shards in slots.items():
            named |= {
                f"{slot}/{n}": values for n, values in plan.layout.unsharded(shards, room).items()
            }
        return named


@dataclass(frozen=True)
class FullStateDict:
    """What one leg leaves to the next."""

    weights: Mapping[str, Array]
    workers: Sequence[Mapping[str, Array]]
    counters: Sequence[Counters]

    def for_worker(
        self, plan: ExecutionPlan, worker: int, blocks: Iterable[Block], state: Iterable[Parameter]
    ) -> LocalStateDict:
        """If there are more workers than before, they take after the old ones in turn."""
        after, old = plan.attempt.after, worker % len(self.workers)
        assert after
        # Where there is only one optimizer, it is filed as worker 0's.
        stepper = 0 if after.rule.combined or plan.rule.combined else old
        counters = self.counters[stepper]._replace(scaling=self.counters[old].scaling)
        local_state, own = LocalStateDict(counters=counters), self.workers[old]
        for block in blocks:
            slots = local_state.blocks[block.index]
            slots |= _slots(plan, block, self.workers[stepper], OPTIMIZER)
            slots |= _slots(plan, block, own, PAST) if plan.attempt.seamless else {}
        for name in (part.name for part in state):
            if STATE + name in own or name in self.weights:
                frozen = STATE + name not in own
                local_state.state[name] = self.weights[name] if frozen else own[STATE + name]
        return local_state

    def weights_of(self, plan: ExecutionPlan, block: Block) -> Array:
        return plan.layout.flattened(
            block, ((name, self.weights[name]) for name in block.unsharded_names)
        )

    def for_shard(self, plan: ExecutionPlan, block: Block, span: slice) -> dict[str, Array]:
        """The slots of its hooks. A shard that is new takes what is not sharded from the first."""
        filed, by_shard = self.workers[0], defaultdict[str, dict[str, Array]](dict)
        for key in sorted(key for key in filed if key.startswith(STATE + HOOK)):
            slot, _, shard = key.removeprefix(STATE).partition("/")
            by_shard[shard][slot] = filed[key]
        own = by_shard.get(_shard_name(block, span)) or by_shard[min(by_shard, default="")]
        whole = _slots(plan, block, filed, HOOK)
        return {slot: flat[span].copy() for slot, flat in whole.items()} | own

    def for_rank(self, plan: ExecutionPlan, rank: int) -> LocalStateDict:
        if rank in plan.layout.servers:
            local_state = LocalStateDict(counters=self.counters[0])
            spans = [
                (each, plan.layout.stepped_by(rank, each.index)) for each in plan.layout.blocks
            ]
            blocks = [block for block, span in spans if span]
            local_state.blocks |= {b.index: self.for_shard(plan, b, s) for b, s in spans if s}
            for block in blocks if plan.rule.combined else ():
                local_state.blocks[block.index] = _slots(plan, block, self.workers[0], OPTIMIZER)
        else:
            role = plan.layout.stages[rank]
            blocks, state = role.blocks, role.state
            local_state = self.for_worker(plan, role.worker, blocks, state)
        for block in blocks:
            slots, span = local_state.blocks[block.index], plan.layout.stepped_by(rank, block.index)
            if span:
                weights = self.weights_of(plan, block)
                slots[WEIGHTS] = weights[span].copy() if plan.layout.servers else weights
            if plan.rule.combined:
                whole = local_state.take(block, OPTIMIZER)
                own = {name: flat[span].copy() for name, flat in whole.items() if span}
                local_state.add(block.index, OPTIMIZER, own)
        return local_state


def _shard_name(block: Block, span: slice) -> str:
    return f"{span.start} {span.stop} {block.parameters[0].name}"


def _slots(
    plan: ExecutionPlan, block: Block, named: Mapping[str, Array], prefix: str
) -> dict[str, Array]:
    pairs = (key.partition("/") for key in named if key.startswith(prefix))
    return {
        slot: plan.layout.flattened(
            block, ((n, named[f"{slot}/{n}"]) for n in block.unsharded_names)
        )
        for slot in sorted({slot for slot, _, name in pairs if name in block.unsharded_names})
    }
