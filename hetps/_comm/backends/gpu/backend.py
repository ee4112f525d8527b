"""The backend that runs hetps's own algorithms on the GPUs of a host, each as one kernel."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from hetps._comm.algorithms import kernels, registry
from hetps._comm.algorithms.collective import COLLECTIVES, Collective, Team
from hetps._comm.algorithms.plan import Plan, Step, TwoLevelPlan
from hetps._comm.algorithms.reductions import Reduction
from hetps._comm.algorithms.task import Task
from hetps._comm.backends.base import Backend, Launch, Operation
from hetps._comm.backends.gpu.executor import Executor, Program
from hetps._comm.backends.gpu.primitives import Primitive, fuse, one_hop
from hetps._comm.backends.gpu.stream import CollectiveStream
from hetps._comm.backends.plans import PlanBackend
from hetps._core.devices import Array, address, overlap
from hetps._core.errors import PeerTimeoutError

ONE_HOP_BYTES = 512 << 10
"""While a rank sends no more than this, the number of hops counts for more than the bytes."""

_REMEMBERED = 1024
_EVERY_CHUNK = COLLECTIVES["all_reduce"]  # Which has and wants them all.


class KernelBackend(Backend):
    """Runs plans by the kernel among the `local` ranks, which are those of this rank's host.

    If the group has other hosts, it runs only two-level plans, and leaves their middle to `plans`.
    """

    def __init__(
        self, plans: PlanBackend, local: Sequence[int], executor: Executor, stream: CollectiveStream
    ) -> None:
        self._plans, self._local = plans, tuple(local)
        self.executor, self._stream = executor, stream
        self.has_all_ranks = len(local) == plans.transport.size
        self._launches: dict[tuple[str, Task, int], Launch] = {}

    def runs(self, algorithm: str, task: Task) -> bool:
        """Whether it can run one of hetps's own algorithms. The host's other ranks agree."""
        return bool(self._phases(algorithm, task))

    def launch(self, algorithm: str, task: Task) -> Launch | None:
        return self._launch(algorithm, task, 0) if self.has_all_ranks else None

    def prepare(self, algorithm: str, task: Task) -> Operation:
        if launch := self.launch(algorithm, task):
            return functools.partial(self._stream.run, launch)
        return functools.partial(self._run_two_levels, algorithm, task)

    def check(self, finished: bool) -> None:
        if self.executor.gave_up:
            raise PeerTimeoutError(
                f"the GPU of {self._stream.names([self._plans.transport.rank])} waited "
                f"{self._stream.timeout:g} s for {self._stream.names(self.awaited())}, so its "
                "results from then on are void. Look for what holds them up, or raise the timeout "
                "if they are only slow."
            )
        if finished:
            self.executor.forget_awaited()

    def awaited(self) -> list[int]:
        return [self._local[rank] for rank in self.executor.awaited()]

    def close(self, abort: bool) -> None:
        if abort:
            self.executor.abort()

    def close_ipc(self) -> None:
        """Lets go of the other ranks' memory. No launch may be running, or follow."""
        self.executor.close_peers()
        self._launches.clear()  # They refer back to this, which would then keep its memory.

    def _team(self, task: Task) -> Team:
        return task.team._replace(order=self._plans.order)

    def _phases(self, algorithm: str, task: Task) -> "list[_Phase]":
        return _phases(task.collective, algorithm, self._team(task), self._local)

    def _launch(self, algorithm: str, task: Task, phase: int) -> Launch:
        if (key := (algorithm, task, phase)) not in self._launches:
            if len(self._launches) >= _REMEMBERED:
                self._launches.clear()
            self._launches[key] = self._make_launch(*key)
        return self._launches[key]

    def _make_launch(self, algorithm: str, task: Task, phase: int) -> Launch:
        chunks, primitives = self._phases(algorithm, task)[phase]
        lengths, seen = task.cut_into(chunks), task if self.has_all_ranks else _in_between(task)

        @functools.cache
        def program(in_place: bool) -> Program:
            return self.executor.pack(primitives, seen, lengths, in_place)

        def queue(x: Array, out: Array) -> None:
            self.executor.launch(program(overlap(x, out)), x, out, self._stream.timeout)

        return Launch(self, queue)

    async def _run_two_levels(self, algorithm: str, task: Task, x: Array, out: Array) -> None:
        """All three phases work in place on one array of every chunk, in the messages' dtype."""
        plan = registry.plan_for(task.collective, algorithm, self._team(task))
        assert isinstance(plan, TwoLevelPlan)
        (given, wanted), size, values = task.places, sum(task.lengths), out
        if (out.size, out.dtype) != (size, task.wire_dtype):
            values = self.executor.device.lease(size, task.wire_dtype)
        if x.size and address(x) != address(values[given]):
            kernels.convert(x, values[given])
        await self._stream.run(self._launch(algorithm, task, 0), values, values)
        between = self._plans.prepare_plan(Plan(plan.chunks, plan.between), _in_between(task))
        await between(values, values)
        await self._stream.run(self._launch(algorithm, task, 1), values, values)
        result = out if values is out else values[wanted]
        if task.reduction:
            task.reduction.finish(result, task.contributors, out)
        elif result is not out:
            out[...] = result


_Phase = tuple[int, list[Primitive]]
"""The number of chunks, and the primitives of one launch."""


@functools.lru_cache(maxsize=256)
def _phases(
    collective: Collective, algorithm: str, team: Team, local: tuple[int, ...]
) -> list[_Phase]:
    """One for a single host, two around the messages between hosts, or none if it cannot run."""
    is_alone = len(local) == team.size
    if algorithm == registry.DIRECT:
        return [(collective.chunks(team.size) or 1, one_hop(collective, team))] * is_alone
    plans = [registry.plan_for(collective, algorithm, team._replace(rank=n)) for n in local]
    if is_alone:
        found = [fuse(plans, collective, team)]
    elif levels := [plan for plan in plans if isinstance(plan, TwoLevelPlan)]:
        on_host = Team(local.index(team.rank), len(local), 0, (0,) * len(local))

        def renumbered(steps: Sequence[Step]) -> Plan:
            return Plan(
                plans[0].chunks, (Step(s.verb, s.chunks, local.index(s.peer)) for s in steps)
            )

        found = [
            fuse([renumbered(plan.before) for plan in levels], _EVERY_CHUNK, on_host),
            fuse([renumbered(plan.after) for plan in levels], _EVERY_CHUNK, on_host),
        ]
    else:
        return []
    return [(plans[0].chunks, each[local.index(team.rank)]) for each in found] if all(found) else []


def _in_between(task: Task) -> Task:
    """The task as its phases see it, whose results are neither divided nor narrowed."""
    how = task.reduction
    plain = how and Reduction("sum" if how.op == "mean" else how.op, how.ufunc, how.dtype)
    return replace(task, collective=_EVERY_CHUNK, dtype=task.wire_dtype, reduction=plain)
