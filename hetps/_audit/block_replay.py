"""For a replay: the weights that workers pull from, passing through their recorded states."""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple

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
from hetps._sync.messages import GradientInfo, pooled
from hetps._sync.norms import clip_factor, norm, square
from hetps._sync.record import Use
from hetps._train.plan.execution import ExecutionPlan

State = tuple[int, ...]


class ReplayedPush(NamedTuple):
    update: Array
    use: Use
    weights: Array | None
    """On which its last minibatch ran, where the server is told of them."""
    info: GradientInfo | None


class BlockStart(NamedTuple):
    values: Array
    snapshots: dict[State, Array]
    optimizer: Optimizer
    """For `bsp`."""
    hooks: list[dict[str, Hook]]
    """For each of the block's segments."""


class BlockReplay(ABC):
    """Of one block. It goes on as far as the pushes that have been recomputed let it."""

    def __init__(
        self, plan: ExecutionPlan, block: Block, history: History, start: BlockStart
    ) -> None:
        self._plan, self._block, self._end = plan, block, history.totals[0]
        self._wanted = Counter(
            history.snapshot_of(use) for use in history.forward if use.block == block.index
        )
        self.values, self._snapshots = start.values, dict[State, Array]()
        self.outlasting: dict[int, Array] = {}
        """By round, the snapshots that minibatches after this leg would run on."""
        for state, values in start.snapshots.items():
            self._keep(state, values)
        self.pushes: list[deque[ReplayedPush]] = [deque() for _ in history.totals]

    def reach(self, state: State | None) -> bool:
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
            self.outlasting |= {state[0]: values} if len(set(state)) == 1 else {}

    @abstractmethod
    def _advance(self) -> bool: ...


class ServerReplay(BlockReplay):
    """Pushes are added one by one, in the server's order."""

    def __init__(
        self, plan: ExecutionPlan, block: Block, history: History, start: BlockStart
    ) -> None:
        super().__init__(plan, block, history, start)
        holder = history.header.blocks[block.index].holders[0]
        self._additions = deque(history.additions.get((block.index, holder), ()))
        self._sees = list(history.header.starts)
        self._correctors = [
            (segment.span, Corrector(hooks[CUSTOM], plan.updates) if CUSTOM in hooks else None)
            for segment, hooks in zip(plan.layout.segments[block.index], start.hooks, strict=True)
        ]

    def _advance(self) -> bool:
        if not self._additions or not self.pushes[self._additions[0].workers[0]]:
            return False
        (worker,), last = self._additions[0].workers, self._additions.popleft().last
        update, use, stale, _ = self.pushes[worker].popleft()
        if stale is not None:
            parts = [
                correct(
                    (update[span], self.values[span], stale[span]),
                    self._sees,
                    use.sees,
                    worker,
                    last,
                )
                for span, correct in self._correctors
                if correct
            ]
            update = np.concatenate(parts)
        self.values, self._sees[worker] = self.values + update, last
        self._keep(tuple(self._sees), self.values)
        return True


class AllReduceReplay(BlockReplay):
    """`bsp`. All blocks step together, since clipping joins them."""

    def __init__(
        self,
        plan: ExecutionPlan,
        block: Block,
        history: History,
        start: BlockStart,
        blocks: list["AllReduceReplay"],
    ) -> None:
        super().__init__(plan, block, history, start)
        self._blocks, self._steps = blocks, history.header.starts[0]
        additions = history.additions.get((block.index, plan.layout.owners[block.index][0]), ())
        first = next(iter(additions), None)
        self._collective = (first.algorithm, first.hosts) if first and first.ring else (DIRECT, ())
        self._optimizer, self._lag = start.optimizer, plan.layout.lag(block)

    def _advance(self) -> bool:
        if not all(self.pushes):
            return False
        sums, infos = map(list, zip(*(block._sum() for block in self._blocks), strict=True))
        segments = self._plan.layout.stepped
        if limit := self._plan.job.optimizer.clip_norm:
            parts = (
                total[s.span] for total, held in zip(sums, segments, strict=True) for s in held
            )
            factor = clip_factor(norm(map(square, parts)), limit)
            sums = [total * factor for total in sums]
        for block, total, info in zip(self._blocks, sums, infos, strict=True):
            block._steps += 1
            block.values = block._optimizer.step(
                total, block.values, block._steps, block._lag, 1, block.values, info.unused
            )
            block._keep((block._steps,) * len(self.pushes), block.values)
        return True

    def _sum(self) -> tuple[Array, GradientInfo]:
        pushed = [pushes.popleft() for pushes in self.pushes]
        gradients, info = (
            [each.update for each in pushed],
            pooled([p.info for p in pushed if p.info]),
        )
        total = _summed(gradients, *self._collective, fused=True)
        return total * self._plan.updates.rescale(self._steps + 1, info.count), info


class GroupReplay(BlockReplay):
    """`groups`. Each worker has weights of its own."""

    def __init__(
        self, plan: ExecutionPlan, block: Block, history: History, start: BlockStart
    ) -> None:
        super().__init__(plan, block, history, start)
        self._groups = deque(history.groups)
        self._collectives = {
            each.number: (each.algorithm, each.hosts)
            for holder in history.header.blocks[block.index].holders
            for each in history.averagings.get((block.index, holder), ())
        }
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
        self.values = _summed(parts, algorithm, hosts, fused=False) / len(parts)
        for worker, step in steps.items():
            self._own[worker] = (step, self.values)
            if worker in stepping:
                self._keep_own(worker)
        return True


def block_replays(
    plan: ExecutionPlan, history: History, starts: list[BlockStart]
) -> list[BlockReplay]:
    pairs = zip(plan.layout.blocks, starts, strict=True)
    if not plan.rule.combined:
        kind = GroupReplay if history.header.grouping else ServerReplay
        return [kind(plan, block, history, start) for block, start in pairs]
    blocks: list[AllReduceReplay] = []
    blocks += [AllReduceReplay(plan, block, history, start, blocks) for block, start in pairs]
    return list(blocks)


def _summed(parts: list[Array], algorithm: str, hosts: Sequence[int], fused: bool) -> Array:
    """In the order in which the run's collective summed them.

    The orders of MPI's and NCCL's are not known; those are taken in rank order, as "direct" is.
    """
    if algorithm in (DIRECT, MPI, NCCL):
        return sum(parts[1:], parts[0])
    copies = [part.copy() for part in parts]

    async def no_step(own: slice) -> None:
        pass

    def all_reduce(transport: Transport) -> Coroutine[Any, Any, str]:
        group, values = ProcessGroup(transport), copies[transport.rank]
        if fused:
            return group.reduce_step_gather(values, no_step, algorithm)
        return group.run("all_reduce", values, values, algorithm=algorithm)

    Simulation(Network([*map(str, hosts or [0] * len(parts))])).run(all_reduce)
    return copies[0]
