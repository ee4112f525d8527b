"""The collectives among a block's owners, in place: round a ring, or through shared memory."""

from collections.abc import Sequence

from hetps._comm.algorithms.collective import Team
from hetps._comm.algorithms.registry import plan_for
from hetps._comm.algorithms.task import Task
from hetps._comm.backends.executor import execute
from hetps._comm.backends.handshake import Handshake
from hetps._comm.call import Call, agree
from hetps._comm.operands import form_of
from hetps._comm.transport.base import Transport
from hetps._core.devices import Array
from hetps._core.ranges import split_evenly


class Ring:
    def __init__(
        self, transport: Transport, ranks: Sequence[int], like: Array, conversation: int
    ) -> None:
        """For flat buffers `like` that one."""
        self._transport, self._ranks, self._conversation = transport, ranks, conversation
        team = Team(ranks.index(transport.rank), len(ranks), 0, (0,) * len(ranks))
        segments = split_evenly(like.size, len(ranks))
        self.own = segments[team.rank]
        """Where this rank has the sum, between the two halves."""
        forms = [form_of(like[segment]) for segment in segments]
        summing = [Call("reduce_scatter", "sum", x=form_of(like))] * team.size
        self._summing = agree(summing, team).task
        self._sharing = agree([Call("all_gather", x=form) for form in forms], team).task

    async def reduce_scatter(self, values: Array) -> None:
        await self._run(self._summing, values, values[self.own])

    async def all_gather(self, values: Array) -> None:
        await self._run(self._sharing, values[self.own], values)

    async def all_reduce(self, values: Array) -> None:
        await self.reduce_scatter(values)
        await self.all_gather(values)

    async def _run(self, task: Task, x: Array, out: Array) -> None:
        if len(self._ranks) > 1:
            plan = plan_for(task.collective, "ring", task.team)
            await execute(plan, task, self._transport, x, out, self._ranks, self._conversation)


class Huddle(Ring):
    """For owners on one host. It sums in rank order, and holds up the rank's other tasks."""

    def __init__(
        self,
        transport: Transport,
        ranks: Sequence[int],
        like: Array,
        conversation: int,
        handshake: Handshake,
    ) -> None:
        super().__init__(transport, ranks, like, conversation)
        self._handshake = handshake

    async def _run(self, task: Task, x: Array, out: Array) -> None:
        self._handshake.direct(0, task, x, out)
