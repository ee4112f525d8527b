"""Gathers the ranks' belongings and writes them as a checkpoint, while training goes on."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from hetps._devices import Array
from hetps._errors import warn
from hetps._runtime import checkpoints
from hetps._runtime.belongings import allocator, spare_room
from hetps._runtime.blueprint import Blueprint
from hetps._runtime.checkpoints import Manifest, Shelf
from hetps._runtime.holdings import HOOK, OPTIMIZER, Counters, Holdings
from hetps._transport.base import Transport
from hetps._transport.loop import Future


class Archivist:
    """It takes in one worker at a time, so it never holds more than one's."""

    def __init__(self, blueprint: Blueprint, transport: Transport, shelf: Shelf) -> None:
        self._blueprint, self._transport, self._shelf = blueprint, transport, shelf
        self._room = spare_room(blueprint)
        self._writing: Future[None] | None = None
        self._failure: OSError | None = None
        self.saved = blueprint.leg.after.step if blueprint.leg.after else None
        """The step of the latest checkpoint."""

    async def idle(self) -> None:
        if self._writing:
            await self._writing

    def begin(self, manifest: Manifest, weights: Mapping[str, Array]) -> None:
        """When it is idle, and every rank has been told to save."""
        self._writing = self._transport.loop.spawn(self._write(manifest, weights))

    async def _write(self, manifest: Manifest, weights: Mapping[str, Array]) -> None:
        blueprint, shelf, self._failure = self._blueprint, self._shelf, None
        await self._on_disk(partial(shelf.add_file, manifest, checkpoints.WEIGHTS, weights))
        shared, manifest.counters = Holdings(), [Counters()] * len(blueprint.workers)
        for rank in blueprint.servers:
            await self._take(rank, shared, shared)
        for worker in reversed(range(len(blueprint.workers))):
            # Worker 0 comes last, since `bsp`'s one optimizer is filed as its own.
            own = Holdings() if worker else shared
            for rank in (n for n, role in enumerate(blueprint.stages) if role.worker == worker):
                await self._take(rank, own, shared)
            manifest.counters[worker] = own.counters
            name, arrays = checkpoints.worker_file(worker), own.by_name(blueprint, self._room)
            await self._on_disk(partial(shelf.add_file, manifest, name, arrays))
        await self._on_disk(partial(shelf.commit, manifest, blueprint.job.checkpoint.keep))
        if not self._failure:
            self.saved = manifest.step
            return
        shelf.discard_draft()
        warn(
            f"cannot write {shelf.path(manifest.step)}: {self._failure.strerror}. Earlier "
            "checkpoints are untouched; mend the disk before the next one is due"
        )

    async def _take(self, rank: int, own: Holdings, shared: Holdings) -> None:
        blueprint, allocate = self._blueprint, allocator(self._room)
        part = await Holdings.receive(self._transport, rank, allocate)
        own.counters = own.counters.joined(part.counters)
        own.state |= part.state
        for index, slots in part.blocks.items():
            block, span = blueprint.blocks[index], blueprint.stepped_by(rank, index)
            sharded = (HOOK, OPTIMIZER) if blueprint.rule.combined else (HOOK,)
            for slot, values in slots.items():
                if span and slot.startswith(sharded):
                    shared.add_segment(block, span, slot, values, allocate)
                else:
                    own.blocks[index][slot] = values

    async def _on_disk(self, work: Callable[[], None]) -> None:
        """On a thread, since rank 0 is a stage too. After a failure nothing more is tried."""
        if self._failure:
            return
        with ThreadPoolExecutor(1) as thread:
            await self._transport.when((outcome := thread.submit(work)).done)
        try:
            outcome.result()
        except OSError as error:
            self._failure = error
