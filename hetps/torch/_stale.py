"""The modes of a `DistributedOptimizer` in which each worker pushes updates of its own."""

import atexit
import secrets
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import numpy as np

from hetps._comm.subgroups import plain_groups
from hetps._comm.transport import departures
from hetps._comm.transport.loop import Signal, wait_all
from hetps._comm.transport.progress import ProgressThread
from hetps._core.devices import HOST, Array, Gpu, moved_to, to_host
from hetps._core.errors import warn
from hetps._model.layout import Block, between_parameters, shard_evenly
from hetps._pipeline.processor import RealProcessor
from hetps._sync.codecs import is_users
from hetps._sync.context import COORDINATOR, SyncContext
from hetps._sync.hooks import POLICY, Hook
from hetps._sync.links import LocalBlock, PeerLink
from hetps._sync.memory import choose_memory
from hetps._sync.modes.diloco import OuterStep
from hetps._sync.record import Use
from hetps._sync.replica import Replica
from hetps._sync.server import ShardHooks, shards_of
from hetps.torch._attempt import Attempt, Workers
from hetps.torch._carried import Carried, CarriedState
from hetps.torch._own_updates import OwnUpdates, Wave
from hetps.torch._record import Recorder
from hetps.torch._tensors import FlatParameters

_FINISHING = 2**40 - 1  # A step that no attempt reaches.


class StaleAttempt(Attempt):
    """A replica of each block, and this rank's shards of the server, on one event loop.

    A progress thread runs that loop while the user's code computes. An update is what the user's
    optimizer adds to the weights, times the worker's share.
    """

    def __init__(
        self,
        workers: Workers,
        parameters: FlatParameters,
        start: int,
        number: int,
        carried: Carried,
    ) -> None:
        """`start` is the number of steps before this attempt, and `number` that of attempts."""
        self._workers = workers  # Its communicators must outlive an optimizer that is dropped.
        self._comm, self._dispatcher = workers.comm, workers.messages._dispatcher
        self._name = self._comm._dispatcher.share("step", secrets.token_hex(8), str)[0]
        self._parameters, self._number = parameters, number
        self.start = self.steps = start
        self._share = 1.0
        keys, mode, self._rule, servers = workers.settings
        transport, blocks = self._dispatcher.transport, parameters.blocks
        everyone, self._rank = range(transport.size), transport.rank
        self._weight, self._loop = mode.weight(transport.size), transport.loop

        home = parameters.device if servers and keys.device != "cpu" else HOST
        self._device, carrier, self._routes = self._dispatcher.guard(
            "step", choose_memory, transport, home, everyone, servers
        )
        self._flush = carrier.flush
        # On the program's own stream, the shards' sums would queue behind its passes.
        self._stream = home.side_stream() if isinstance(home, Gpu) else nullcontext()
        self._segments = shard_evenly(blocks, servers) if servers else [[] for _ in blocks]
        if is_users(keys.compress):
            self._segments = [*map(between_parameters, blocks, self._segments)]
        holders = [[each.rank for each in held] or everyone for held in self._segments]
        self._log = Recorder(transport, workers.record, workers.settings, blocks, holders, start)
        sync = SyncContext(
            RealProcessor(carrier),
            self._rule,
            [everyone] * len(blocks),
            self._log,
            device=self._device,
            start=[start] * transport.size,
            compress=keys.compress,
            wave_share=lambda *_: self._share if self._rule.outer else 1.0,
        )
        groups = plain_groups(carrier, {block.index: everyone for block in blocks})

        def hooks(block: Block) -> ShardHooks:
            policy = Hook.named(keys.policy, POLICY).function if keys.policy else None
            outer = self._carried.outer(block, mode.hooks(keys))
            return ShardHooks(OuterStep(sync.processor, outer) if outer else None, policy=policy)

        self._changed = Signal()
        with self._scope():
            self._carried = CarriedState(
                carried, keys.compress, self._segments, self._rank, self._device
            )
            flats = parameters.read(self._device)
            self._shards = shards_of(
                sync, blocks, self._segments, lambda b, span: flats[b.index][span].copy(), hooks
            )
            local_blocks = [
                LocalBlock(block, self._changed, held, [], groups[block.index], flat.copy)._replace(
                    compressor=self._carried.compressor(block)
                )
                for block, held, flat in zip(blocks, self._segments, flats, strict=True)
            ]
            self._replicas = [
                Replica(sync, block, self._rank, link, eager=keys.pull == "eager")
                for block, link in zip(blocks, mode.links(sync, local_blocks), strict=True)
            ]
            origins = [
                flat * self._weight if not self._rank else np.zeros_like(flat) for flat in flats
            ]
            self._own = OwnUpdates(Wave(start, origins))
            self._is_ready()  # Sends the first pull, which must come before any push.
        tasks = [each.link.run() for each in self._replicas] + [s.run() for s in self._shards]
        tasks += [mode.coordinate(sync, keys)] if self._rank == COORDINATOR else []
        self._tasks = [*map(self._loop.spawn, tasks)]
        self._unfinished: list[Wave] = []
        self._weights: Sequence[Array] | None = None
        """Those that the parameters hold, if they are known to."""
        sees = (start,) * transport.size
        self._uses = [Use(self._rank, start + 1, b.index, "forward", sees, start) for b in blocks]
        self._thread = ProgressThread(self._loop, self._scope)
        atexit.register(self._leave_unfinished)

    def step(self, take_step: Callable[[], object], share: float, overflowed: bool | None) -> None:
        if (before := self._weights) is None:
            with self._thread.paused():
                before = self._parameters.read(self._device)
        if not overflowed:
            take_step()
        with self._thread.paused():
            for use in self._uses:
                self._log.record(use)
            updates = self._parameters.read(self._device)
            for update, old in zip(updates, before, strict=True):
                np.subtract(update, old, out=update)
                if not self._rule.outer:
                    update *= share * self._weight
            self._share = share
            self._add(updates)
            weights = self._load_next_weights()
        self._weights = None if self._parameters.are_rounded else weights

    def push_again(self, waves: Sequence[Wave]) -> None:
        """Before the first step: repeats the saved waves that the starting weights lack."""
        with self._thread.paused():
            for last, flats in waves:
                sums = [self._device.leased_copy(moved_to(self._device, flat)) for flat in flats]
                while self.steps + 1 < last:
                    self._add([np.zeros_like(each) for each in sums])
                self._add(sums)
            self._load_next_weights()

    def own_updates(self) -> dict[str, Any]:
        if self._rule.outer:  # Its weights are no sum of updates.
            return {"attempt": self._name}
        with self._thread.paused():
            saved = self._own.saved(self._parameters.blocks, self._unfinished, self._weight)
        return saved | {"attempt": self._name}

    def carried(self) -> Carried:
        with self._thread.paused():
            return self._carried.saved()

    def finish(self) -> list[int]:
        atexit.unregister(self._leave_unfinished)
        self._close()
        self._drain()
        with self._scope():
            self._parameters.write([*map(self._final_weights, self._replicas)])
            for block in self._parameters.blocks if self._rule.outer else ():
                self._carried.gather_momentum(self._comm, block)
            self._device.finish()
            self._routes.close_ipc(self._rank)
        steps: list[int] = self._comm.all_gather(np.array([self.steps])).tolist()
        self._log.end(steps)
        return steps

    def _add(self, updates: list[Array]) -> None:
        self.steps += 1
        for replica, update in zip(self._replicas, updates, strict=True):
            replica.add(update)  # Which makes it the wave's sum so far.
            replica.push_if_due()
        self._unfinished = [Wave(self.steps, updates)]
        if self.steps % self._rule.wave == 0:
            self._own.waves.append(self._unfinished.pop())
            self._own.settle(self._rule.others(self.steps + 1) if self._rule.exact else self.steps)

    def _is_ready(self) -> bool:
        # A list, since `ready` also sends a replica's pull, and so must be asked of every one.
        return all([each.ready(self.steps + 1) for each in self._replicas])  # noqa: C419

    def _load_next_weights(self) -> list[Array]:
        self._loop.catch_up()
        self._wait("step", self.steps + 1, self._changed.until(self._is_ready))
        versions = [each.version(self.steps + 1) for each in self._replicas]
        self._uses = [
            Use(self._rank, self.steps + 1, block, "forward", each.sees, each.pulled, each.bound)
            for block, each in enumerate(versions)
        ]
        self._parameters.write(weights := [each.values for each in versions])
        return weights

    def _wait(self, call: str, step: int, coroutine: Coroutine[Any, Any, None]) -> None:
        # So a timeout names the workers that have not come to this step, and not their servers.
        self._dispatcher.transport.meeting = self._number * (_FINISHING + 1) + step
        with closing(coroutine):
            self._dispatcher.guard(call, self._loop.run, coroutine)

    def _close(self) -> None:
        with self._thread.paused():
            for replica in self._replicas:
                replica.close()

    def _drain(self) -> None:
        async def drain() -> None:
            await wait_all(self._tasks)
            await self._log.flush()
            await self._flush()

        with self._thread.paused():
            self._thread.stop()
            self._wait("finish", _FINISHING, drain())
            self._dispatcher.transport.meeting = 0

    def _final_weights(self, replica: Replica) -> Array:
        if isinstance(replica.link, PeerLink):
            return replica.link.values
        block = replica.block
        own = [to_host(shard.values) for shard in self._shards if shard.block == block.index]
        gathered: Array = self._comm.all_gather(own[0] if own else np.empty(0, block.dtype))
        return gathered

    def _leave_unfinished(self) -> None:
        """At exit. The others may still be training, and need this rank's shards until they end."""
        if self._dispatcher.unusable or self._thread.is_stopped:
            return
        warn(
            f"rank {self._rank} ended without optimizer.finish(), so its model never got the final "
            "weights; call that on every rank after the loop"
        )
        self._close()
        departures.leave()
        self._drain()

    @contextmanager
    def _scope(self) -> Iterator[None]:
        with self._device.current(), self._stream:
            yield
