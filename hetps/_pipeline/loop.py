"""The one loop that runs every schedule: do the first action that is ready, or wait."""

import random
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import chain, repeat
from typing import TypeVar

from hetps._comm.transport.base import Topic, Transport
from hetps._comm.transport.channel import Channel
from hetps._comm.transport.loop import Future, Signal
from hetps._formats import trace
from hetps._model.costs import OpCost
from hetps._model.interface import Activations
from hetps._model.tensor_parallel.group import in_turns
from hetps._pipeline.leader import Follower, Leader
from hetps._pipeline.p2p import Neighbour
from hetps._pipeline.schedules.built_in import SCHEDULES, Action, ActionQueue, Work
from hetps._sync.context import COORDINATOR
from hetps._sync.norms import GradientNorms
from hetps._sync.replica import Replica
from hetps._train.commands import Command, Pause, Run, Save
from hetps._train.executor import StageExecutor
from hetps._train.plan.execution import ExecutionPlan, StageRole
from hetps._train.rank_log import RankLog

T = TypeVar("T")

_OPPOSITE = {Work.FORWARD: Work.BACKWARD, Work.BACKWARD: Work.FORWARD, Work.WEIGHTS: Work.WEIGHTS}


class StageLoop:
    def __init__(
        self,
        transport: Transport,
        plan: ExecutionPlan,
        role: StageRole,
        passes: StageExecutor,
        replicas: list[Replica],
        log: RankLog,
        changed: Signal,
    ) -> None:
        """`changed` is notified whenever something that an action may wait for has arrived."""
        self._transport, self._plan, self._role = transport, plan, role
        self._passes, self._replicas, self._log = passes, replicas, log
        self._changed, self._rule = changed, plan.rule_of(role)
        self._place, job = plan.place(role), plan.job
        ranks = range(role.tp_groups[0][0], role.tp_groups[-1][-1] + 1)

        def neighbour(step: int, is_end: bool) -> Neighbour | None:
            if role.member or (is_end and len(role.chunks) == 1):
                return None
            peer = role.tp_groups[(role.stage + step) % role.stages][0]
            return Neighbour(transport, passes.device, peer, step > 0, changed)

        self._before, self._after = neighbour(-1, role.first), neighbour(1, role.last)
        self._leader = Leader(transport, () if role.member else role.tp_group[1:])
        self._follower = (
            Follower(transport, role.tp_group[0], changed, self._norm_of) if role.member else None
        )
        self._norms = (
            GradientNorms(transport, ranks, 1, conversation=1) if plan.needs_norms else None
        )
        self._op_costs, self._slowdown = plan.op_costs(role), plan.slowdown(role)
        self._norm: Future[float] | None = None
        self._loading = 0
        self._worker = plan.workers[role.worker]
        self._weights = [sum(block.nbytes for block in chunk.blocks) for chunk in role.chunks]
        self._jitter = random.Random(f"{job.train.seed} {role.worker} {role.place}")
        self._limit = self._started = self._updated = plan.attempt.start[role.worker]
        self._paused: str | None = None
        """Why, as the trace calls it."""
        self._stopped = self._busy = self._sent_frozen = False
        self._next: tuple[str, Action | None] = ("", None)
        """The action that it last looked at, after what that waits for."""
        self._rested = Signal()

    def activity(self) -> str:
        obstacle, action = self._next
        if not action or (self._paused and not self._busy):
            return "waiting for rank 0's word to go on"
        named = f"the {action.work.value} of minibatch {action.minibatch}".replace(
            "ward", "ward pass"
        )
        if self._busy:
            return f"running {named}"
        source = self._ends(action.work)[0]
        if obstacle == trace.WAIT_FOR_PIPELINE and source and action.work is not Work.UPDATE:
            return f"waiting for rank {source.peer}, for {named}"
        return f"{obstacle.replace('wait', 'waiting')}, for {named}"

    async def run(self) -> None:
        loop, last = self._transport.loop, self._plan.minibatches
        neighbours = [neighbour for neighbour in (self._before, self._after) if neighbour]
        listening = [each.run() for each in neighbours] + [r.link.run() for r in self._replicas]
        listening += [self._follower.run()] if self._follower else []
        background = loop.spawn(loop.gather([self._obey(), *listening]))
        queues = SCHEDULES[self._plan.job.pipeline.schedule or ""](self._place)
        own = [ActionQueue(queue, self._rule.delay) for queue in queues]
        while self._updated < last and not self._stopped:
            obstacle, action = self._paused or trace.WAIT_FOR_PIPELINE, None
            for agenda in [self._follower] if self._follower else () if self._paused else own:
                if not (head := agenda.next_within(self._limit)):
                    continue
                action = head
                if not (obstacle := self._obstacle(action) or ""):
                    agenda.strike(action)
                    self._leader.announce(action, self._limit, self._loss_count(action))
                    self._busy, self._next = True, ("", action)
                    await self._perform(action)
                    self._busy = False
                    self._rested.notify()
                    break
            else:
                start, self._next = loop.now(), (obstacle, action)
                await self._changed.wait()
                self._log.trace(obstacle, start)
        for each in (*self._replicas, *neighbours, self._leader, self._passes.loader):
            if each:
                each.close()
        self._next = ("", None)
        await background
        self._log.hold(self._passes.held)

    async def _obey(self) -> None:
        coordinator: Channel[Command] = Channel(
            self._transport, COORDINATOR, Topic.CONTROL, incoming=Command
        )
        while not self._stopped:
            command, _ = await coordinator.receive()
            if isinstance(command, Run):
                self._paused, self._limit = None, command.limit
            elif isinstance(command, Pause):
                await self._pause(command.why)
            elif isinstance(command, Save):
                await self._save()
            else:
                self._stopped = True
            self._changed.notify()

    async def _pause(self, why: str) -> None:
        self._paused = why
        await self._rested.until(lambda: not self._busy)
        self._log.send(position=self._started)
        if self._role.worker == 0 and (state := self._passes.state):
            known = self._plan.model.frozen if self._sent_frozen else ()
            names, self._sent_frozen = [name for name in state if name not in known], True
            copies = (state[name].copy() for name in names)
            Channel(self._transport, COORDINATOR, Topic.STATE).send(names, *copies)

    async def _save(self) -> None:
        # Nobody has waited for a stage without weights, so it may not have reached its limit.
        self._paused = None
        self._changed.notify()
        await self._rested.until(lambda: self._updated == self._limit and not self._busy)
        await self._changed.until(lambda: all(each.link.settled for each in self._replicas))
        self._paused = trace.CHECKPOINT
        self._passes.train_state.send()
        self._log.send(position=self._started)

    def _obstacle(self, action: Action) -> str | None:
        """What the action is waiting for, as the trace calls it."""
        work, minibatch, microbatch, _ = action
        if minibatch > self._started:
            if work is not Work.FORWARD or self._updated < self._rule.own(minibatch):
                return trace.WAIT_FOR_PIPELINE
            # Every block is asked, and before the input has come, so that their pulls overlap.
            if False in [replica.ready(minibatch) for replica in self._replicas]:
                return trace.WAIT_FOR_WEIGHTS
            if (loader := self._passes.loader) and not loader.ready(minibatch):
                if self._loading != minibatch:
                    self._loading = minibatch
                    self._wake_after(self._transport.when(lambda: loader.ready(minibatch)))
                return trace.WAIT_FOR_DATA
        if work is Work.UPDATE and self._norms:
            return None if self._norm_of(minibatch).done else trace.WAIT_FOR_PIPELINE
        source, part = self._ends(work)[0], self._place.source(action)
        if source and part is not None and (minibatch, microbatch, part) not in source.arrived:
            return trace.WAIT_FOR_PIPELINE
        return None

    def _norm_of(self, minibatch: int) -> Future[float]:
        """Of the worker's gradient for the next update. The first call gives this rank's part."""
        assert self._norms
        if not self._norm:
            self._norm = self._norms.of(minibatch, self._passes.gradients(minibatch))
            self._wake_after(self._norm)
            self._leader.announce(Action(Work.UPDATE, minibatch), None)
        return self._norm

    def _loss_count(self, action: Action) -> float:
        """For an update. Only a split stage's leader hears it from the next stage."""
        if self._follower:
            return self._follower.loss_count
        return self._passes.loss_count(action.minibatch) if action.work is Work.UPDATE else 0.0

    def _wake_after(self, event: Awaitable[object]) -> None:
        async def wake() -> None:
            await event
            self._changed.notify()

        self._transport.loop.spawn(wake())

    def _ends(self, work: Work) -> tuple[Neighbour | None, Neighbour | None]:
        """Where a pass's input comes from, and where its output goes."""
        return (self._before, self._after) if work is Work.FORWARD else (self._after, self._before)

    async def _perform(self, action: Action) -> None:
        start = self._transport.loop.now()
        await (self._update if action.work is Work.UPDATE else self._pass)(action)
        self._log.trace(action.work.value, start, action.minibatch)

    async def _update(self, action: Action) -> None:
        norm, self._norm = self._norm.value if self._norm else 0.0, None
        op_cost = self._plan.budget.workload.op_cost(action, 0, sum(self._weights), OpCost())
        update = partial(self._passes.update, action.minibatch, norm, self._loss_count(action))
        await self._compute(update, op_cost, action)
        self._updated = action.minibatch
        limit = self._follower.limit if self._follower else self._limit
        for replica in self._replicas:
            replica.push_if_due(halt=action.minibatch == limit)

    async def _pass(self, action: Action) -> None:
        work, minibatch, microbatch, chunk = action
        (source, target), part = self._ends(work), self._place.source(action)
        given = Activations()
        if source and part is not None:
            given = source.arrived.pop((minibatch, microbatch, part))
        piece = self._plan.pieces(self._role.worker, minibatch)[microbatch : microbatch + 1]
        samples = sum(each.stop - each.start for each in piece)

        def run() -> Activations:
            if minibatch > self._started:
                self._started = minibatch
                self._passes.begin(minibatch)
            # An empty piece still travels, so that no stage overtakes the one before it.
            return self._passes.run(action, given) if samples else Activations()

        workload = self._plan.budget.workload
        op_cost = workload.op_cost(action, samples, self._weights[chunk], self._op_costs[chunk])
        made = await self._compute(run, op_cost, action)
        if target and self._place.source(action._replace(work=_OPPOSITE[work])) is not None:
            target.send((minibatch, microbatch, self._place.part(chunk)), made)

    async def _compute(self, work: Callable[[], T], op_cost: OpCost, action: Action) -> T:
        worker = self._worker
        slowdown, sigma = self._slowdown, worker.jitter
        if sigma:
            slowdown *= self._jitter.lognormvariate(-sigma * sigma / 2, sigma)
        if worker.stall_chance:
            # Drawn for the worker and the minibatch, so that every mode meets the same stalls.
            seed = self._plan.job.train.seed
            dice = random.Random(f"{seed} {self._role.worker} {action.minibatch} stall")
            slowdown *= worker.stall if dice.random() < worker.stall_chance else 1
        if len(self._role.tp_group) == 1:
            return await self._transport.compute(work, op_cost, slowdown)
        op_costs = chain([op_cost], repeat(OpCost()))
        return await in_turns(
            work, lambda step: self._transport.compute(step, next(op_costs), slowdown)
        )
