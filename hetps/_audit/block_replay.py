"""The global weights in a replay, which pass through the states that the record names."""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from hetps._audit.history import History
from hetps._comm.algorithms.registry import DIRECT, MPI, NCCL
from hetps._comm.group import ProcessGroup
from hetps._comm.transport.base import Transport
from hetps._comm.transport.simulated import Network, Simulation
from hetps._core.devices import Array
from hetps._model.layout import Block
from hetps._model.optimizers import Optimizer
from hetps._sync.hooks import CUSTOM, Corrector, Hook
from hetps._sync.messages import GradientInfo, Push, pooled
from hetps._sync.modes.diloco import OUTER
from hetps._sync.norms import clip_factor, norm, square
from hetps._sync.replica import Past
from hetps._train.plan.execution import ExecutionPlan

State = tuple[int, ...]
"""How many updates of each worker the global weights hold."""


class ReplayedPush(NamedTuple):
    """A wave's recomputed update, waiting for its turn to be added."""

    header: Push
    update: Array
    stale_weights: Array | None
    """The weights on which its last minibatch ran, if `optimizer.custom` needs them."""


class BlockStart(NamedTuple):
    """What a block's global weights start an attempt with."""

    block: Block
    values: Array
    snapshots: dict[State, Array]
    """The starting weights, and older ones that the first minibatches run on."""
    optimizer: Optimizer
    """For `bsp`."""
    hooks: list[dict[str, Hook]]
    """For each of the block's segments."""


class BlockReplay(ABC):
    """Replays the global weights of one block, as far as the recomputed `pushes` allow.

    It keeps each snapshot until the last minibatch that ran on it has taken it.
    """

    def __init__(self, plan: ExecutionPlan, history: History, start: BlockStart) -> None:
        self._plan, self._index, self._end = plan, start.block.index, history.totals[0]
        uses = (use for use in history.forward if use.block == self._index)
        self._wanted = Counter(map(history.snapshot_of, uses))
        self.values, self._snapshots = start.values, dict[State, Array]()
        self.past: Past = {}
        """The snapshots that minibatches after this attempt would run on."""
        for state, values in start.snapshots.items():
            self._keep(state, values)
        self.pushes: list[deque[ReplayedPush]] = [deque() for _ in history.totals]

    def reach(self, state: State | None) -> bool:
        """Advances to `state`, or with None to the end. False if a push is still missing."""
        while state not in self._snapshots and self._advance():
            pass
        return state in self._snapshots

    def take(self, state: State) -> Array:
        self._wanted[state] -= 1
        return self._snapshots[state] if self._wanted[state] else self._snapshots.pop(state)

    def _keep(self, state: State, values: Array) -> None:
        if self._wanted[state]:
            self._snapshots[state] = values
        if (rule := self._plan.rule).fixed and rule.last_served_by(state[0]) > self._end:
            self.past |= {("version", state[0], state[0]): values} if len(set(state)) == 1 else {}

    @abstractmethod
    def _advance(self) -> bool: ...


class ServerReplay(BlockReplay):
    """Replays a parameter server, which adds pushes one by one in the recorded order."""

    def __init__(self, plan: ExecutionPlan, history: History, start: BlockStart) -> None:
        super().__init__(plan, history, start)
        holder = history.header.blocks[self._index].holders[0]
        self._additions = deque(history.additions.get((self._index, holder), ()))
        self._sees = list(history.header.starts)
        self._shards = list(zip(plan.layout.segments[self._index], start.hooks, strict=True))

    def _advance(self) -> bool:
        if not self._additions or not self.pushes[self._additions[0].workers[0]]:
            return False
        (worker,) = self._additions.popleft().workers
        push, update, stale = self.pushes[worker].popleft()
        if stale is not None:
            parts = []
            for segment, hooks in self._shards:
                arrays = [each[segment.span] for each in (update, self.values, stale)]
                correct = Corrector(hooks[CUSTOM], self._plan.updates)
                parts.append(correct(arrays, self._sees, worker, push))
            update = np.concatenate(parts)
        self.values, self._sees[worker] = self.values + update, push.last
        self._keep(tuple(self._sees), self.values)
        return True


class OuterReplay(BlockReplay):
    """Replays `diloco`, whose server takes one step on each round of waves."""

    def __init__(self, plan: ExecutionPlan, history: History, start: BlockStart) -> None:
        super().__init__(plan, history, start)
        self._last = history.header.starts[0]
        self._shards = list(zip(plan.layout.segments[self._index], start.hooks, strict=True))

    def _advance(self) -> bool:
        if not all(self.pushes):
            return False
        pushed, first = [pushes.popleft() for pushes in self.pushes], self._last + 1
        self._last, share = pushed[0].header.last, self._plan.updates.wave_share
        parts = [each.update * share(n, first, self._last) for n, each in enumerate(pushed)]
        total = sum(parts[1:], parts[0])
        for segment, hooks in self._shards:
            hooks[OUTER].function(total[segment.span], self.values[segment.span])
        self.values = total
        self._keep((self._last,) * len(pushed), total)
        return True


class AllReduceReplay(BlockReplay):
    """Replays `bsp`. All `blocks` step together, since clipping needs the norm of them all."""

    def __init__(
        self, plan: ExecutionPlan, history: History, start: BlockStart, blocks: list[Self]
    ) -> None:
        super().__init__(plan, history, start)
        self._blocks, self._steps = blocks, history.header.starts[0]
        additions = history.additions.get((self._index, plan.layout.owners[self._index][0]), ())
        first = next(iter(additions), None)
        self._collective = (first.algorithm, first.hosts) if first and first.ring else (DIRECT, ())
        self._optimizer, self._lag = start.optimizer, plan.layout.lag(start.block)

    def _advance(self) -> bool:
        if not all(self.pushes):
            return False
        sums, infos = map(list, zip(*(block._sum() for block in self._blocks), strict=True))
        if limit := self._plan.updates.settings.clip_norm:
            pairs = zip(sums, self._plan.layout.stepped, strict=True)
            parts = (total[segment.span] for total, segments in pairs for segment in segments)
            factor = clip_factor(norm(map(square, parts)), limit)
            sums = [total * factor for total in sums]
        for block, total, info in zip(self._blocks, sums, infos, strict=True):
            block._step(total, info)
        return True

    def _step(self, total: Array, info: GradientInfo) -> None:
        old, self._steps = self.values, self._steps + 1
        self.values = self._optimizer.step(total, old, self._steps, self._lag, 1, old, info.unused)
        self._keep((self._steps,) * len(self.pushes), self.values)

    def _sum(self) -> tuple[Array, GradientInfo]:
        pushed = [pushes.popleft() for pushes in self.pushes]
        info = pooled([each.header.gradient for each in pushed])
        spans = [segment.span for segment in self._plan.layout.stepped[self._index]]
        total = _summed([each.update for each in pushed], *self._collective, spans)
        return total * self._plan.updates.rescale(self._steps + 1, info.count), info


class GroupReplay(BlockReplay):
    """Replays the mode `groups`, in which each worker has weights of its own."""

    def __init__(self, plan: ExecutionPlan, history: History, start: BlockStart) -> None:
        super().__init__(plan, history, start)
        self._groups = deque(history.groups)
        own = (held for (block, _), held in history.averagings.items() if block == self._index)
        self._collectives = {g.number: (g.algorithm, g.hosts) for held in own for g in held}
        self._own = [(step, self.values) for step in history.header.starts]
        for worker in range(len(self._own)):
            self._keep_own(worker)

    def _keep_own(self, worker: int) -> None:
        step, values = self._own[worker]
        self._keep(tuple(step * (n == worker) for n in range(len(self._own))), values)

    def _advance(self) -> bool:
        if not self._groups:
            return False
        steps = dict(zip(self._groups[0].members, self._groups[0].steps, strict=True))
        stepping = [worker for worker in steps if steps[worker] > self._own[worker][0]]
        if not all(self.pushes[worker] for worker in stepping):
            return False
        algorithm, hosts = self._collectives[self._groups.popleft().number]
        parts = [
            self._own[n][1] + self.pushes[n].popleft().update if n in stepping else self._own[n][1]
            for n in steps
        ]
        self.values = _summed(parts, algorithm, hosts) / len(parts)
        for worker, step in steps.items():
            self._own[worker] = (step, self.values)
            if worker in stepping:
                self._keep_own(worker)
        return True


def block_replays(
    plan: ExecutionPlan, history: History, starts: list[BlockStart]
) -> list[BlockReplay]:
    """A replay of each block, of the kind that the run's sync mode calls for."""
    if not plan.rule.combined:
        on_servers = OuterReplay if plan.rule.outer else ServerReplay
        kind = GroupReplay if history.header.grouping else on_servers
        return [kind(plan, history, start) for start in starts]
    blocks: list[AllReduceReplay] = []
    blocks += [AllReduceReplay(plan, history, start, blocks) for start in starts]
    return list(blocks)


def _summed(
    parts: list[Array], algorithm: str, hosts: Sequence[int], spans: Sequence[slice] = ()
) -> Array:
    """Sums `parts` in the order in which the run's collective did.

    The orders of MPI's and NCCL's are not known; those are taken in rank order, as "direct" is.
    """
    if algorithm in (DIRECT, MPI, NCCL):
        return sum(parts[1:], parts[0])
    copies = [part.copy() for part in parts]

    async def no_step(own: list[slice]) -> None:
        pass

    async def all_reduce(transport: Transport) -> object:
        group, values = ProcessGroup(transport), copies[transport.rank]
        if spans:
            return await group.reduce_step_gather([values], [spans], no_step, algorithm)
        return await group.run("all_reduce", values, values, algorithm=algorithm)

    Simulation(Network([*map(str, hosts or [0] * len(parts))])).run(all_reduce)
    return copies[0]
