"""Gathers the ranks' state dicts and writes them as a checkpoint, while training goes on."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from hetps._comm.transport.base import Transport
from hetps._comm.transport.loop import Future
from hetps._core.devices import Array
from hetps._core.errors import warn
from hetps._train.checkpoint.state_dict import (
    HOOK,
    OPTIMIZER,
    TORCH_OPTIM,
    Counters,
    LocalStateDict,
)
from hetps._train.checkpoint.store import WEIGHTS, CheckpointManifest, CheckpointStore, worker_file
from hetps._train.checkpoint.train_state import allocator
from hetps._train.plan.execution import ExecutionPlan


class AsyncCheckpointer:
    """Writes checkpoints in the background, on rank 0.

    It receives and writes one worker's state at a time, which bounds its memory. If the disk fails,
    it warns, and the run goes on.
    """

    def __init__(self, plan: ExecutionPlan, transport: Transport, store: CheckpointStore) -> None:
        self._plan, self._transport, self._store = plan, transport, store
        self._spare = plan.spare_room()
        self._writing: Future[None] | None = None
        self._failure: OSError | None = None
        self.saved = plan.attempt.after.step if plan.attempt.after else None
        """The step of the latest checkpoint."""

    async def idle(self) -> None:
        """Waits until the checkpoint that is being written, if any, is finished."""
        if self._writing:
            await self._writing

    def begin(self, manifest: CheckpointManifest, weights: Mapping[str, Array]) -> None:
        """Starts to write. Call it when `idle`, after every rank has been told to save."""
        self._writing = self._transport.loop.spawn(self._write(manifest, weights))

    async def _write(self, manifest: CheckpointManifest, weights: Mapping[str, Array]) -> None:
        plan, store, self._failure = self._plan, self._store, None
        await self._on_disk(store.add_file, manifest, WEIGHTS, weights)
        shared, manifest.counters = LocalStateDict(), [Counters()] * len(plan.layout.workers)
        for rank in plan.layout.servers:
            await self._take(rank, shared, shared)
        for worker in reversed(range(len(plan.layout.workers))):
            # Worker 0 comes last, since `bsp`'s one optimizer is filed as its own.
            own = LocalStateDict() if worker else shared
            for rank in (n for n, role in enumerate(plan.layout.stages) if role.worker == worker):
                await self._take(rank, own, shared)
            manifest.counters[worker] = own.counters
            name, arrays = worker_file(worker), own.by_name(plan.layout, self._spare)
            await self._on_disk(store.add_file, manifest, name, arrays)
        await self._on_disk(store.commit, manifest, plan.job.checkpoint.keep)
        if not self._failure:
            self.saved = manifest.step
            return
        store.discard_draft()
        warn(
            f"cannot write {store.path(manifest.step)}: {self._failure.strerror}. Earlier "
            "checkpoints are untouched; mend the disk before the next one is due"
        )

    async def _take(self, rank: int, own: LocalStateDict, shared: LocalStateDict) -> None:
        """Receives a rank's state. What is sharded across ranks goes to `shared`, the rest to
        `own`.
        """
        plan, allocate = self._plan, allocator(self._spare)
        part = await LocalStateDict.receive(self._transport, rank, allocate)
        own.counters = own.counters.joined(part.counters)
        for name, values in part.state.items():
            is_shared = plan.rule.combined and name.startswith(TORCH_OPTIM)
            (shared if is_shared else own).state[name] = values
        for index, slots in part.blocks.items():
            block, span = plan.layout.blocks[index], plan.layout.stepped_by(rank, index)
            sharded = (HOOK, OPTIMIZER) if plan.rule.combined else (HOOK,)
            for slot, values in slots.items():
                if span and slot.startswith(sharded):
                    shared.add_segment(block, span, slot, values, allocate)
                else:
                    own.blocks[index][slot] = values

    async def _on_disk(self, work: Callable[..., None], *arguments: object) -> None:
        """Runs `work` on a thread, since rank 0 is a stage too. After a failure it does nothing."""
        if self._failure:
            return
        with ThreadPoolExecutor(1) as thread:
            await self._transport.when((outcome := thread.submit(work, *arguments)).done)
        try:
            outcome.result()
        except OSError as error:
            self._failure = error
