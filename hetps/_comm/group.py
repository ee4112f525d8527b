"""The process group, through which every collective goes: a user's, a benchmark's or training's."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hetps._comm import tuning
from hetps._comm.algorithms import registry
from hetps._comm.algorithms.collective import COLLECTIVES, Team
from hetps._comm.algorithms.reductions import reduction
from hetps._comm.algorithms.registry import DIRECT, MPI, NCCL
from hetps._comm.algorithms.task import Task
from hetps._comm.backends.base import Backend, Launch, Operation, Unavailable
from hetps._comm.backends.gpu.backend import ONE_HOP_BYTES
from hetps._comm.backends.gpu.context import GpuContext
from hetps._comm.backends.handshake import AGREED, Handshake, MessageHandshake
from hetps._comm.backends.mpi import MpiBackend
from hetps._comm.backends.native import NativeEngine
from hetps._comm.backends.plans import TYPICAL_SLICE, PlanBackend
from hetps._comm.backends.shared_memory import SharedMemoryHandshake, can_use_boxes, map_boxes
from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import share
from hetps._comm.transport.endpoint import has_extension
from hetps._comm.transport.subgroup import SubgroupTransport
from hetps._comm.transport.world import allows_threads
from hetps._core.devices import Array, device_of, to_host
from hetps._core.errors import HetpsError

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_SMALL_BYTES = 64 << 10  # Below this the number of hops counts for more than the bytes.
_FOR_LATENCY = ("doubling", "halving", "tree")
_NOT_CONNECTED = Unavailable("this group has only hetps's own algorithms")
_NO_GPUS = Unavailable("NCCL takes only GPU buffers; move the arrays to a GPU")


class Choice(NamedTuple):
    """The algorithm and the backend that a group has chosen for a task, ready to run."""

    algorithm: str
    backend: Backend
    run: Operation
    launch: Launch | None
    """The same as `run`, if it can be queued on a CUDA stream."""

    @property
    def sums_like(self) -> str:
        """The algorithm whose order its sums have."""
        return self.backend.sums_like if isinstance(self.backend, Handshake) else self.algorithm


class ProcessGroup:
    """Asynchronous collectives among the ranks of a transport, real or simulated.

    A new group runs hetps's own algorithms over the transport, and takes no communication to make.
    `connect` adds shared memory and MPI's collectives, and `use_gpus` adds the kernel and NCCL. A
    group runs one collective at a time, and trusts that all ranks call alike; `Dispatcher` checks
    that for users.
    """

    def __init__(self, transport: Transport, slice_bytes: int | None = TYPICAL_SLICE) -> None:
        self.transport, self.rank, self.size = transport, transport.rank, transport.size
        numbers = {host: number for number, host in enumerate(dict.fromkeys(transport.hosts))}
        self.team = Team(self.rank, self.size, 0, tuple(numbers[h] for h in transport.hosts))
        self.handshake: Handshake | None = None
        self.engine: NativeEngine | None = None
        self.gpus: GpuContext | None = None
        self.tuning: tuning.Tuning = {}
        self.plans = PlanBackend(transport, slice_bytes)
        self._gpu_plans = self.plans
        self._backends: dict[str, Backend] = dict.fromkeys((DIRECT, MPI, NCCL), _NOT_CONNECTED)
        self._choices: dict[object, tuple[Task, Choice]] = {}
        self._first_halves: dict[object, tuple[str, str]] = {}
        self._started: deque[tuple[Callable[[], Awaitable[None]], str]] = deque()
        """Of each bucket that has been begun: how to wait for it, and the algorithm of its sum."""

    def connect(self, comm: "Intracomm", tuned: tuning.Tuning, concurrent: bool) -> Handshake:
        """Adds the handshake and MPI's collectives. Call it on every rank, outside the event loop.

        `comm` has the same ranks as the group. `concurrent` says that the loop's other tasks must
        go on while a collective waits.
        """
        self.handshake = self.transport.loop.run(self._best_handshake(concurrent))
        if isinstance(self.handshake, NativeEngine):
            self.engine = self.plans.engine = self.handshake
        self._backends[DIRECT] = self.handshake
        self._backends[MPI] = MpiBackend(self.transport, comm, concurrent)
        self.tuning = tuned
        self.table(gpu=False)  # Refuses a bad file now, on every rank.
        return self.handshake

    async def _best_handshake(self, concurrent: bool) -> Handshake:
        """The fastest kind that every rank can use."""
        transport, native = self.transport, self.transport.native()
        if self.size > 1 and not any(self.team.hosts):
            vote = (can_use_boxes(), has_extension(), native.single_copy)
            votes = await share(transport, vote, tuple[bool, bool, bool])
            in_boxes, in_c, single_copy = map(all, zip(*votes, strict=True))
            if in_boxes and (memory := await map_boxes(transport)):
                boxes = SharedMemoryHandshake(transport, memory)
                return NativeEngine(transport, boxes, single_copy, concurrent) if in_c else boxes
        messages = MessageHandshake(transport, self.team)
        return NativeEngine(transport, messages, False, concurrent) if native.endpoint else messages

    def use_gpus(self, gpus: GpuContext) -> None:
        """Lets the group take GPU buffers, by the kernel and NCCL if `gpus` has them."""
        self.gpus, self._backends[NCCL] = gpus, gpus.nccl or Unavailable(gpus.why_no_nccl)
        self._gpu_plans = gpus.plans

    def subgroup(self, ranks: Sequence[int]) -> "ProcessGroup":
        """A group of some of the ranks, made without communication.

        It shares this group's tags, so the two must not run collectives at the same time.
        """
        transport, plans = self.gpus.transport if self.gpus else self.transport, self._gpu_plans
        group = ProcessGroup(SubgroupTransport(transport, ranks), plans.slice_bytes)
        group.tuning = self.tuning
        return self if len(ranks) == self.size else group

    def close(self, abort: bool = False) -> None:
        """Call on every rank, for its groups in one order. With `abort` it waits for nobody."""
        if self.gpus:
            self.gpus.close(abort)
        if self.engine:
            self.engine.stop()

    async def run(
        self,
        name: str,
        x: Array,
        out: Array,
        lengths: Sequence[int] | None = None,
        algorithm: str = "auto",
    ) -> str:
        """Runs a collective on flat arrays, and returns the algorithm in whose order it summed.

        A reduction is a sum, and the root is rank 0. `lengths` are those of the chunks, for a
        collective that has several.
        """
        if self.size == 1:
            out[...] = x
            return DIRECT
        _, choice = self._chosen(name, x.dtype, lengths or (out.size or x.size,), algorithm)
        if choice.backend.on_host and self.gpus:
            await choice.run(to_host(x), staged := np.empty(out.size, out.dtype))
            out[...] = device_of(out).put(staged)
        else:
            await choice.run(x, out)
        return choice.sums_like

    async def reduce_step_gather(
        self,
        buckets: Sequence[Array],
        spans: Sequence[Sequence[slice]],
        step: Callable[[list[slice]], Awaitable[object]],
        algorithm: str = "auto",
    ) -> list[str]:
        """An all-reduce of each bucket in place, with `step` between the two halves of them all.

        `spans` has each rank's part of each bucket. `step` gets this rank's, which hold the sum,
        and may change those. So each rank does a share of an optimizer's work, as in ZeRO. Returns
        the algorithm of each bucket's sum.
        """
        algorithms = []
        for values, each in zip(buckets, spans, strict=True):
            if self._started:
                completion, name = self._started.popleft()
                await completion()
            else:
                name = await self.run(*self._first_half(values, each, algorithm))
            algorithms.append(name)
        await step([each[self.rank] for each in spans])
        for values, each in zip(buckets, spans, strict=True):
            await self.run("all_gather", values[each[self.rank]], values, _lengths(each))
        return algorithms

    @property
    def overlaps(self) -> bool:
        """Whether `start_reducing` can help. On one host's CPUs it would take the caller's core."""
        if self.gpus:
            return bool(self.gpus.nccl or self._has_kernel)
        return bool(self.engine) and any(self.team.hosts) and allows_threads()

    @property
    def _has_kernel(self) -> bool:
        """Whether the kernel joins all ranks."""
        return bool(self.gpus and self.gpus.kernel and self.gpus.kernel.has_all_ranks)

    def start_reducing(self, values: Array, spans: Sequence[slice]) -> bool:
        """Begins the next bucket of the next `reduce_step_gather`, without waiting for it.

        It runs on a CUDA stream, or on the C extension's thread. The group must be idle, and
        `overlaps`. Returns False if this bucket cannot be begun.
        """
        name, x, out, lengths, algorithm = self._first_half(values, spans, "auto")
        task, choice = self._chosen(name, x.dtype, lengths, algorithm)
        if self.gpus:
            if not choice.launch:
                return False
            event = self.gpus.stream.queue(choice.launch, x, out)
            completion = partial(self.gpus.stream.completion, event)
        elif self.engine and (operation := choice.backend.lower(choice.algorithm, task, True)):
            work = self.engine.start(operation, x, out, (0, AGREED), afresh=False)
            completion = partial(self.engine.completion, work)
        else:
            return False
        self._started.append((completion, choice.sums_like))
        return True

    def _first_half(
        self, values: Array, spans: Sequence[slice], algorithm: str
    ) -> tuple[str, Array, Array, Sequence[int], str]:
        """The arguments of the `run` that leaves each rank with the sum of its span."""
        if (key := (values.dtype, lengths := _lengths(spans), algorithm)) not in self._first_halves:
            self._first_halves[key] = self._choose_first_half(*key)
        name, algorithm = self._first_halves[key]
        if name == "reduce_scatter":
            return name, values, values[spans[self.rank]], lengths, algorithm
        return name, values, values, (values.size,), algorithm

    def _choose_first_half(
        self, dtype: np.dtype[Any], lengths: tuple[int, ...], algorithm: str
    ) -> tuple[str, str]:
        """The collective and its algorithm: all-reduce, if reduce-scatter lacks that algorithm."""
        half = self._task("reduce_scatter", dtype, lengths)
        if algorithm == "auto" and not self._tuned(half):
            whole = self._task("all_reduce", dtype, (sum(lengths),))
            algorithm = self.choose(whole, "auto").algorithm if self._tuned(whole) else "auto"
        has_half = algorithm in ("auto", *registry.names(half.collective, gpu=True))
        return "reduce_scatter" if has_half else "all_reduce", algorithm

    def _chosen(
        self, name: str, dtype: np.dtype[Any], lengths: Sequence[int], algorithm: str
    ) -> tuple[Task, Choice]:
        if (key := (name, dtype, tuple(lengths), algorithm)) not in self._choices:
            task = self._task(*key[:3])
            self._choices[key] = task, self.choose(task, algorithm)
        return self._choices[key]

    def choose(self, task: Task, asked: str) -> Choice:
        """Resolves a name. "auto" is the tuned algorithm, else NCCL, else a rule of thumb."""
        usual = self._by_rule(task) if task.collective.is_scan else NCCL
        name = (self._tuned(task) or usual) if asked == "auto" else asked
        obstacle = (backend := self._backend(name, task)).obstacle(task)
        if obstacle and asked == NCCL:
            raise HetpsError(f"{obstacle}. Or use the algorithm 'auto' or 'ring'.")
        if obstacle or not (asked == name or backend.is_exact(task)):
            backend = self._backend(name := self._by_rule(task), task)
        if task.gpu and self.gpus and backend in (self._gpu_plans, self.gpus.kernel):
            self.gpus.announce_fall_backs(from_nccl=asked == "auto")
        return Choice(name, backend, backend.prepare(name, task), backend.launch(name, task))

    def tuning_key(self, gpu: bool) -> str:
        """The name of this group's entry in the tuning file."""
        means = "GPUs" if gpu else self.handshake.means if self.handshake else "MPI messages"
        return tuning.cluster_key(self.transport.hosts, means)

    def table(self, gpu: bool) -> tuning.Table:
        """What is tuned for this group's buffers on GPUs, or on the host."""
        return tuning.table_of(self.tuning, self.tuning_key(gpu)) if self.tuning else {}

    def _tuned(self, task: Task) -> str | None:
        bands = reversed(self.table(task.gpu).get(task.collective.name, []))
        return next((band.algorithm for band in bands if band.from_bytes <= task.nbytes), None)

    def _by_rule(self, task: Task) -> str:
        known = registry.names(task.collective)
        if DIRECT in known and self._is_best_direct(task):
            return DIRECT
        nested = 1 < len(set(self.team.hosts)) < self.size
        if task.nbytes < _SMALL_BYTES:
            preferred = ["two-level-tree"] * nested + [*_FOR_LATENCY]
        else:
            preferred = ["two-level"] * nested + ["ring", "server"]
        return next(each for each in [*preferred, "pairwise"] if each in known)

    def _is_best_direct(self, task: Task) -> bool:
        if not task.gpu:
            return bool(self.handshake and task.nbytes <= self.handshake.most_bytes(task))
        return self._has_kernel and task.nbytes * (self.size - 1) <= ONE_HOP_BYTES

    def _backend(self, name: str, task: Task) -> Backend:
        if not task.gpu:
            return _NO_GPUS if name == NCCL else self._backends.get(name, self.plans)
        kernel = self.gpus and self.gpus.kernel
        if kernel and name not in (MPI, NCCL) and kernel.runs(name, task):
            return kernel
        return self._backends.get(name, self._gpu_plans)

    def _task(self, name: str, dtype: np.dtype[Any], lengths: tuple[int, ...]) -> Task:
        reducer = reduction("sum", dtype) if COLLECTIVES[name].reduces else None
        return Task(COLLECTIVES[name], self.team, dtype, lengths, reducer, bool(self.gpus))


def _lengths(spans: Sequence[slice]) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in spans)
