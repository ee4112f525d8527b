"""The role of a rank that runs a stage: it ties the pipeline's loop to the weights and the data."""

import random
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import chain, repeat
from typing import TypeVar

from hetps._comm.transport.channel import Channel
from hetps._comm.transport.loop import Future, Signal, run_blocking
from hetps._core.devices import to_host
from hetps._formats import trace
from hetps._model.costs import OpCost
from hetps._model.interface import Activations
from hetps._pipeline.actions import Action, ActionQueue, U
from hetps._pipeline.loop import ActionSource, StageLoop
from hetps._pipeline.p2p import StageLinks
from hetps._sync.context import COORDINATOR
from hetps._sync.norms import GradientNorms
from hetps._train.commands import BUFFERS, COMMANDS, Command, Pause, Run, Save
from hetps._train.context import TrainContext
from hetps._train.executor import StageExecutor
from hetps._train.followers import Follower, Leader

T = TypeVar("T")


class StageRank:
    """The role of a stage: it performs the actions that its `StageLoop` picks.

    It tells the loop when a minibatch's weights and data have arrived, and has the `StageExecutor`
    do the arithmetic. Meanwhile it carries out the coordinator's commands.
    """

    def __init__(self, context: TrainContext, executor: StageExecutor, changed: Signal) -> None:
        """`changed` is notified whenever something that an action may wait for has arrived."""
        plan, sync, self._log, self._train_state = context
        transport, pipeline = sync.transport, plan.strategy.pipeline
        self._plan, self._transport, self._processor = plan, transport, sync.processor
        self._executor, self._changed = executor, changed
        self._role = role = plan.layout.stages[transport.rank]
        progress = pipeline.progress(role.stage, role.stages, plan.attempt.minibatches(role.worker))
        self._leader = Leader(transport, () if role.member else role.members[1:])
        self._follower: Follower | None = None
        self._links: StageLinks | None = None
        queues: list[ActionSource]
        if role.member:
            self._follower = Follower(transport, role.members[0], changed, self._norm_of)
            queues = [self._follower]
        else:
            leaders = [ranks[0] for ranks in role.ranks_by_stage]
            self._links = StageLinks(transport, sync.device, leaders, progress, changed)
            queues = [ActionQueue(q, role.delay) for q in pipeline.schedule(progress.position)]
        self._loop = StageLoop(progress, queues, self._links, self, changed)
        self.activity = self._loop.activity

        ranks = [*chain.from_iterable(role.ranks_by_stage)]
        self._norms = GradientNorms(transport, ranks, 1, 1) if plan.updates.needs_norms else None
        self._norm: Future[float] | None = None
        self._op_costs, self._slowdown = plan.op_costs(role), role.slowdown
        self._weight_bytes = [sum(block.nbytes for block in chunk.blocks) for chunk in role.chunks]
        self._jitter = random.Random(f"{plan.job.train.seed} {role.worker} {role.place}")
        self._loading, self._sent_frozen = 0, False

    async def run(self) -> None:
        loop, executor = self._transport.loop, self._executor
        listeners = (self._links, self._follower, *(each.link for each in executor.replicas))
        background = loop.spawn(loop.gather([self._listen(), *(x.run() for x in listeners if x)]))
        await self._loop.run(self._log)
        for each in (*executor.replicas, self._links, self._leader, executor.loader):
            if each:
                each.close()
        await background
        self._log.usage.pushed = sum(each.link.bytes_pushed for each in executor.replicas)
        self._log.usage.pulled = sum(each.link.bytes_pulled for each in executor.replicas)

    def prefetch(self, minibatch: int) -> str | None:
        # Every block is asked, so that their pulls overlap.
        if False in [replica.ready(minibatch) for replica in self._executor.replicas]:
            return trace.WAIT_FOR_WEIGHTS
        if (loader := self._executor.loader) and not loader.ready(minibatch):
            if self._loading != minibatch:
                self._loading = minibatch
                self._wake_after(self._transport.when(lambda: loader.ready(minibatch)))
            return trace.WAIT_FOR_DATA
        return None

    def can_update(self, minibatch: int) -> bool:
        return not self._norms or self._norm_of(minibatch).done

    async def perform(self, action: Action, given: Activations) -> Activations:
        executor, workload, minibatch = self._executor, self._plan.costs.workload, action.minibatch
        limit = self._follower.limit if self._follower else self._loop.limit
        if action.work is U:
            # Only the leader of a split stage hears the loss's count from the next stage.
            count = self._follower.loss_count if self._follower else executor.loss_count(minibatch)
            norm, self._norm = self._norm.value if self._norm else 0.0, None
            self._leader.announce(action, limit, count)
            cost = workload.op_cost(action, 0, sum(self._weight_bytes), OpCost())
            await self._compute(partial(executor.update, minibatch, norm, count), cost, minibatch)
            for replica in executor.replicas:
                replica.push_if_due(halt=minibatch == limit)
            return Activations()
        self._leader.announce(action, limit)
        pieces = self._plan.updates.pieces(self._role.worker, minibatch)
        samples = sum(each.stop - each.start for each in pieces[action.microbatch :][:1])
        chunk = (self._weight_bytes[action.chunk], self._op_costs[action.chunk])
        cost = workload.op_cost(action, samples, *chunk)
        return await self._compute(partial(executor.run, action, given), cost, minibatch)

    async def _compute(self, work: Callable[[], T], cost: OpCost, minibatch: int) -> T:
        """Runs `work`, slowed down by the worker's `slowdown`, `jitter` and stalls."""
        worker, slowdown = self._role.config, self._slowdown
        if sigma := worker.jitter:
            slowdown *= self._jitter.lognormvariate(-sigma * sigma / 2, sigma)
        if worker.stall_chance:
            # Drawn for the worker and the minibatch, so that every mode meets the same stalls.
            seed = self._plan.job.train.seed
            draw = random.Random(f"{seed} {self._role.worker} {minibatch} stall")
            slowdown *= worker.stall if draw.random() < worker.stall_chance else 1
        if len(self._role.members) == 1:
            return await self._processor.compute(work, cost, slowdown)
        costs = chain([cost], repeat(OpCost()))
        return await run_blocking(
            work, lambda stretch: self._processor.compute(stretch, next(costs), slowdown)
        )

    def _norm_of(self, minibatch: int) -> Future[float]:
        """The norm of the worker's gradient. The first call contributes this rank's part."""
        assert self._norms
        if not self._norm:
            self._norm = self._norms.of(minibatch, self._executor.gradients(minibatch))
            self._wake_after(self._norm)
            self._leader.announce(Action(U, minibatch), None)
        return self._norm

    def _wake_after(self, event: Awaitable[object]) -> None:
        async def wake() -> None:
            await event
            self._changed.notify()

        self._transport.loop.spawn(wake())

    async def _listen(self) -> None:
        commands: Channel[Command] = Channel(self._transport, COORDINATOR, COMMANDS, 0, Command)
        while not self._loop.stopped:
            command, _ = await commands.receive()
            if isinstance(command, Run):
                self._loop.paused, self._loop.limit = None, command.limit
            elif isinstance(command, Pause):
                await self._pause(command.why)
            elif isinstance(command, Save):
                await self._save()
            else:
                self._loop.stopped = True
            self._changed.notify()

    async def _pause(self, why: str) -> None:
        self._loop.paused = why
        await self._loop.became_idle.until(lambda: not self._loop.busy)
        self._log.send(position=self._loop.progress.started)
        if self._role.worker == 0 and (state := self._executor.state):
            model = self._plan.model
            known = model.frozen if self._sent_frozen else model.base
            names, self._sent_frozen = [name for name in state if name not in known], True
            copies = (to_host(state[n] if n in model.frozen else state[n].copy()) for n in names)
            Channel(self._transport, COORDINATOR, BUFFERS).send(names, *copies)

    async def _save(self) -> None:
        # Nobody has waited for a stage without weights, so it may not have reached its limit.
        loop, replicas = self._loop, self._executor.replicas
        loop.paused = None
        self._changed.notify()
        await loop.became_idle.until(lambda: loop.progress.updated == loop.limit and not loop.busy)
        await self._changed.until(lambda: all(each.link.settled for each in replicas))
        loop.paused = trace.CHECKPOINT
        self._train_state.send()
        self._log.send(position=loop.progress.started)
