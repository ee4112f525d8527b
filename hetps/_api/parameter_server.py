"""The parameter server of `hetps train`, for a training loop of the user's own."""

import numbers
import os
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from hetps._comm.call import ArraySpec, Call
from hetps._comm.communicator import Communicator, init
from hetps._comm.operands import builtin, form_of, like, view_out
from hetps._comm.transport.channel import Channel
from hetps._comm.transport.loop import Future, Signal, wait_all
from hetps._comm.transport.world import world
from hetps._core import devices
from hetps._core.devices import (
    HOST,
    Array,
    accumulator,
    device_of,
    dtype_named,
    moved_to,
    to_host,
    view,
    view_key,
)
from hetps._core.errors import HetpsError, PeerTimeoutError, count, suggest
from hetps._model.layout import Parameter, make_blocks, named, shard_evenly
from hetps._pipeline.processor import RealProcessor
from hetps._sync import record
from hetps._sync.context import SyncContext
from hetps._sync.links import ServerLink
from hetps._sync.memory import choose_memory
from hetps._sync.messages import PUBLICATIONS
from hetps._sync.replica import Replica
from hetps._sync.server import ServerShard, shards_of
from hetps._sync.staleness import Staleness
from hetps._train.commands import COMMANDS
from hetps._train.folder import claim
from hetps._train.rank_log import RankLog, collect

T = TypeVar("T")
_View = Callable[[Any, ArraySpec], Array]

_VERDICT_SECONDS = 2.0  # How much longer than the first server the others wait.
_BUFFER_ADVICE = "name any that is assigned and not trained in ParameterServer(buffers=)"
_NEEDS = {
    "out": "it needs every name in params",
    "updates": f"it needs every weight; {_BUFFER_ADVICE}",
    "buffers": "pass every buffer's new value, as in push(updates, buffers=model.state_dict())",
}


class ParameterServer:
    """A parameter server with bounded staleness, for a training loop of your own.

    The last `servers` ranks hold the global weights, and call `serve`. The other ranks are
    workers, which call `pull` and `push` at each step and `close` at the end. A worker sends the
    sum of its updates once per wave, which is `Nm` consecutive pushes. Its `pull` waits while it
    is more than `D` waves ahead of the slowest worker.

    Construct it on every rank, with the same names, shapes, dtypes and settings. Its calls wait
    for as long as the timeout of `hetps.init`. A rank whose weights are all on one GPU keeps and
    sums them there.

    Args:
        params: A dict from names to arrays or tensors, such as a `state_dict`. Rank 0's values
            are the starting weights. Results have the same kind, device and dtype, but 16-bit
            floats are summed in float32.
        D: The staleness bound, in waves. `None` sets no bound, which is asynchronous training.
        Nm: The number of pushes in a wave. 1 gives plain stale synchronous parallel (SSP).
        servers: The number of server ranks. Each holds an equal share of the elements.
        record: A new folder in which the first server writes a record for `hetps audit`.
        buffers: The names in `params` whose values are assigned and not trained, such as batch
            norm's statistics. Each worker keeps its own, and worker 0's are in the result.

    Raises:
        MismatchError: The ranks passed different names, shapes, dtypes or settings.
        PeerTimeoutError: A rank did not arrive in time.
        HetpsError: An argument is invalid, or no rank is left to be a worker.
    """

    worker: int | None
    """This rank's index among the workers, from 0, or `None` on a server."""
    workers: int
    """The number of workers."""

    def __init__(
        self,
        params: Mapping[str, Any],
        D: int | None = 1,
        Nm: int = 1,
        servers: int = 1,
        record: str | os.PathLike[str] | None = None,
        buffers: Iterable[str] = (),
    ) -> None:
        # A communicator of its own keeps its messages apart from the user's collectives.
        self._comm = comm = Communicator(world(), timeout=init()._dispatcher.transport.timeout)
        self._dispatcher, self._transport = comm._dispatcher, comm._dispatcher.transport
        D, Nm, servers = builtin(D), builtin(Nm), builtin(servers)
        try:
            _check_settings(D, Nm, servers, comm.size)
            start = _views(params)
            buffers = _checked_buffers(buffers, start)
            described = ", ".join(f"{name}: {a.dtype}{list(a.shape)}" for name, a in start.items())
            settings = f"{D=}, {Nm=}, {servers=}, record={record is not None}, {buffers=}"
            call = Call(f"ParameterServer({{{described}}}, {settings})")
        except HetpsError as problem:
            call = Call("ParameterServer", problem=str(problem))
        self._dispatcher.insist(call, "ParameterServer")

        self.workers = comm.size - servers
        self.worker = comm.rank if comm.rank < self.workers else None
        self._params = {builtin(name): (params[name], form_of(start[name])) for name in params}
        self._buffer_blocks = make_blocks(
            [Parameter(name, start[name].shape, start[name].dtype) for name in buffers]
        )
        self._take_buffers({name: start.pop(name) for name in buffers})
        self._share_buffers()
        self._trained = list(start)
        self._rule = Staleness(delay=int(Nm), wave=int(Nm), bound=None if D is None else int(D))
        self._blocks = make_blocks(
            [Parameter(name, a.shape, accumulator(a.dtype)) for name, a in start.items()]
        )
        self._segments = shard_evenly(self._blocks, range(self.workers, comm.size))
        self._folder = None if record is None else Path(record)
        self._dispatcher.together(self._start_record)
        self._changed, self._log = Signal(), RankLog(self._transport, writer=self.workers)
        owners = [range(self.workers)] * len(self._blocks)
        device, *others = {*map(device_of, start.values())}
        roles = (HOST if others else device, range(self.workers), range(self.workers, comm.size))
        self._device, self._carrier, self._routes = self._dispatcher.guard(
            "ParameterServer", choose_memory, self._transport, *roles
        )
        self._sync = SyncContext(
            RealProcessor(self._carrier), self._rule, owners, self._log, device=self._device
        )
        self._shards = self._run("ParameterServer", self._distribute(start))
        self._links = [
            ServerLink(self._sync, block, self._changed, segments)
            for block, segments in zip(self._blocks, self._segments, strict=True)
            if self.worker is not None
        ]
        self._replicas = [
            Replica(self._sync, block, comm.rank, link, eager=False)
            for block, link in zip(self._blocks, self._links, strict=False)
        ]
        self._running = [self._transport.loop.spawn(link.run()) for link in self._links]
        self._verdict = self._leave_blame_to_first_server()
        # Starts those tasks. Python would warn of them if the server were dropped unused.
        self._run("ParameterServer", wait_all([self._transport.loop.sleep_until(0)]))
        self._pushes = 0
        self._pulled = self._over = False

    @property
    def clock(self) -> int:
        """The number of waves that this worker has sent."""
        sent = self._rule.wave_end(self._pushes) if self._over else self._pushes
        return sent // self._rule.wave

    def pull(self, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Returns the weights for this worker's next step, once the staleness bound is met.

        They contain all of this worker's own updates, and at least as many of the other workers'
        as the bound requires. Fresh weights are fetched at the start of each wave, and within a
        wave only if the bound forces it.

        Args:
            out: A dict like `params` to write the values into, such as `model.state_dict()`.

        Returns:
            A dict like `params`. Its buffers are those that this worker pushed last.

        Raises:
            PeerTimeoutError: The slowest worker or a server did not catch up in time.
            HetpsError: `out` does not match `params`, or this rank is a server or has closed.
        """
        self._require("pull", worker=True)
        targets = None if out is None else self._matching("out", out, self._params, view_out)
        minibatch = self._pushes + 1
        self._run("pull", self._refresh(minibatch, always=self._pushes % self._rule.wave == 0))
        with self._device.current():
            versions = [replica.version(minibatch) for replica in self._replicas]
            self._device.finish()
        if self._folder and not self._pulled:
            for block, v in enumerate(versions):
                use = record.Use(self._comm.rank, minibatch, block, "forward", v.sees, v.pulled)
                self._log.record(use)
        self._pulled = True
        weights = self._named(version.values for version in versions)
        if out is None or targets is None:
            return self._as_given(weights)
        _check_overlaps(weights, targets)
        for name, target in targets.items():
            _copy_into(weights[name], target)
        return dict(out)

    def push(self, updates: Mapping[str, Any], buffers: Mapping[str, Any] | None = None) -> None:
        """Adds one step's updates to the weights. They are sent when their wave is complete.

        Args:
            updates: For every weight, the array to add to it, such as `-lr * gradient`. The
                arrays are copied, so they may be reused at once.
            buffers: The new value of every buffer, if there are any. Weights in this dict are
                ignored, so a whole `state_dict` may be passed.

        Raises:
            PeerTimeoutError: A server did not take the updates in time.
            HetpsError: A name is missing or unknown, an array does not match its parameter, or
                this rank is a server or has closed.
        """
        self._require("push", worker=True)
        arrays = self._matching("updates", updates, self._trained, _view_update)
        names = [p.name for block in self._buffer_blocks for p in block.parameters]
        for name in (name for name in names if name in updates):
            raise HetpsError(
                f"{name!r} is a buffer, and takes no update; pass its new value in buffers="
            )
        self._take_buffers(self._matching("buffers", buffers or {}, names, _view_update))
        with (device := self._device).current():
            arrays = {name: moved_to(device, array) for name, array in arrays.items()}
            for replica in self._replicas:
                block = replica.block
                replica.add(block.flatten(arrays, device.lease(block.size, block.dtype)))
                replica.push_if_due()
                replica.forget_if_unused()
        self._pushes, self._pulled = self._pushes + 1, False
        self._run("push", self._deliver())

    def close(self) -> dict[str, Any]:
        """Ends this worker's training, and waits for the other workers to end theirs.

        It sends the last wave even if that is short. A worker that has closed holds nobody back,
        so workers may take different numbers of steps. The server's memory is then freed.

        Returns:
            A dict like `params`, with the starting weights plus every worker's updates, and with
            worker 0's last buffers.

        Raises:
            PeerTimeoutError: Another rank did not finish in time.
            HetpsError: This rank is a server, or has already closed.
        """
        self._require("close", worker=True)
        with self._device.current():
            for replica in self._replicas:
                replica.close()
        return self._finish("close", self._leave())

    def serve(self) -> dict[str, Any]:
        """Answers the workers until all of them have closed. Call it on each server rank.

        Returns:
            The final weights, as `close` returns them.

        Raises:
            PeerTimeoutError: A worker kept the server waiting for too long. The message names it.
            HetpsError: This rank is a worker, or has already finished serving.
        """
        self._require("serve", worker=False)
        try:
            return self._finish("serve", self._serve())
        except PeerTimeoutError as error:
            self._announce(str(error).removeprefix("in serve, "))
            raise

    def _leave_blame_to_first_server(self) -> Future[None] | None:
        """A worker sees only a silent server. The server knows which workers hold it up."""
        # Neither function below may refer to `self`, which the transport would then keep alive.
        transport, shards, first = self._transport, self._shards, self.workers
        if transport.rank == first:
            transport.suspects = lambda: (
                {rank for shard in shards for rank in shard.laggards()} or transport.awaited()
            )
            return None

        async def hear_verdict() -> None:
            channel: Channel[str | None] = Channel(transport, first, COMMANDS, incoming=str | None)
            if verdict := (await channel.receive())[0]:
                raise PeerTimeoutError(f"the server on {verdict}")

        transport.timeout += _VERDICT_SECONDS
        return transport.loop.spawn(hear_verdict())

    def _announce(self, verdict: str | None) -> None:
        """On the first server, tells the others why the job failed, or None if it did not."""
        for rank in self._transport.peers() if self._comm.rank == self.workers else ():
            Channel(self._transport, rank, COMMANDS).send(verdict)

    async def _distribute(self, start: dict[str, Array]) -> list[ServerShard]:
        """Sends rank 0's weights to the servers."""
        transport, device, flats = self._carrier, self._device, {}
        for block, segments in zip(self._blocks, self._segments, strict=True):
            arrays = {p.name: moved_to(device, start[p.name]) for p in block.parameters}
            flats[block.index] = flat = block.flatten(arrays, device.empty(block.size, block.dtype))
            for segment in segments:
                if transport.rank == 0:
                    self._channel(segment.rank, block.index).send(None, flat[segment.span])
                elif transport.rank == segment.rank:
                    await self._channel(0, block.index).receive_into(flat[segment.span])
        await transport.flush()
        return shards_of(
            self._sync, self._blocks, self._segments, lambda b, span: flats[b.index][span].copy()
        )

    async def _refresh(self, minibatch: int, always: bool) -> None:
        for replica in self._replicas if always else ():
            replica.link.pull(minibatch)
        # A list, since `ready` also sends a replica's pull, and so must be asked of every one.
        await self._changed.until(
            lambda: all([r.ready(minibatch) and not r.link.unanswered for r in self._replicas])  # noqa: C419
        )

    async def _deliver(self) -> None:
        # Nothing moves while the user computes, and other workers may be waiting for this wave.
        await self._carrier.flush()
        for link in self._links:
            await link.settle(most=1)  # Or a slow server would make this rank's memory grow.

    async def _leave(self) -> None:
        await wait_all(self._running)
        self._log.send(last=True)

    async def _serve(self) -> None:
        transport = self._transport

        async def run_shards() -> None:
            await transport.loop.gather(shard.run() for shard in self._shards)
            self._log.send(last=True)

        writes = transport.rank == self.workers
        await transport.loop.gather([run_shards(), *([self._write_record()] if writes else [])])
        for shard in self._shards:
            for rank in range(transport.size):
                self._channel(rank, shard.block).send(None, shard.values)

    def _start_record(self) -> None:
        if self._folder and self._comm.rank == self.workers:
            blocks = [
                record.BlockInfo([p.name for p in block.parameters], [s.rank for s in segments])
                for block, segments in zip(self._blocks, self._segments, strict=True)
            ]
            rule, workers = self._rule, self.workers
            header = record.Header(record.FORMAT, "ParameterServer", rule, workers, blocks)
            claim(self._folder, record.FILE_NAME, record.encode(header))

    async def _write_record(self) -> None:
        path = self._folder / record.FILE_NAME if self._folder else Path(os.devnull)
        with path.open("ab") as file:
            await collect(self._transport, lambda rank, batch: file.write(batch.record))
            file.write(record.encode(record.Ending(self._shards[0].sees)))

    def _finish(self, call: str, part: Coroutine[Any, Any, None]) -> dict[str, Any]:
        """Runs this rank's last `part`, receives the final weights, and frees everything."""

        async def final_weights() -> list[Array]:
            await part
            flats = [self._device.empty(block.size, block.dtype) for block in self._blocks]
            await self._transport.loop.gather(
                self._channel(segment.rank, block).receive_into(flat[segment.span])
                for block, flat in enumerate(flats)
                for segment in self._segments[block]
            )
            self._announce(None)
            if self._verdict:
                await self._verdict
            await self._carrier.flush()
            return flats

        self._over = True
        flats = self._run(call, final_weights())
        self._share_buffers()
        final = self._as_given(self._named(flats))
        self._routes.close_ipc(self._comm.rank)
        self._comm.close()
        # The program may keep this object, so it lets go of all arrays, and of their pool.
        del self._shards, self._replicas, self._links, self._sync, self._params, self._buffers
        del self._routes, self._carrier
        self._device = HOST
        return final

    def _take_buffers(self, values: Mapping[str, Array]) -> None:
        values = {name: to_host(array) for name, array in values.items()}
        self._buffers = [block.flatten(values) for block in self._buffer_blocks]

    def _share_buffers(self) -> None:
        """Gives every rank those of rank 0, which is worker 0."""
        for flat in self._buffers:
            self._comm.broadcast(flat, out=flat)

    def _named(self, flats: Iterable[Array]) -> dict[str, Array]:
        return named(self._blocks, flats) | named(self._buffer_blocks, self._buffers)

    def _channel(self, peer: int, block: int) -> Channel[None]:
        return Channel(self._carrier, peer, PUBLICATIONS, block)

    def _run(self, call: str, coroutine: Coroutine[Any, Any, T]) -> T:
        with closing(coroutine), self._device.current():
            result = self._dispatcher.guard(call, lambda: self._transport.loop.run(coroutine))
            self._device.finish()  # The next call may come on another stream.
        return result

    def _require(self, call: str, worker: bool) -> None:
        if self._over:
            raise HetpsError(f"{call}() came after this ParameterServer was closed")
        if worker != (self.worker is not None):
            role, instead = ("a server", "serve()") if worker else ("a worker", "pull and push")
            raise HetpsError(f"rank {self._comm.rank} is {role}: call {instead}, not {call}()")

    def _matching(
        self, what: str, given: Mapping[str, Any], needed: Iterable[str], view_one: _View
    ) -> dict[str, Array]:
        """Views of the `needed` entries of the argument `what`, each checked against `params`."""
        if not isinstance(given, Mapping):
            raise HetpsError(f"{what} must be a dict like params, not {type(given).__name__}")
        for name in given.keys() - self._params.keys():
            raise HetpsError(f"{what} has the unknown name {name!r}. {suggest(name, self._params)}")
        arrays = {}
        for name in needed:
            if name not in given:
                raise HetpsError(f"{what} lacks {name!r}; {_NEEDS[what]}")
            try:
                arrays[name] = view_one(given[name], self._params[name][1])
            except HetpsError as error:
                raise HetpsError(f"{what}[{name!r}]: {error}") from None
        return arrays

    def _as_given(self, weights: dict[str, Array]) -> dict[str, Any]:
        """Copies, of the kind, device and dtype that `params` had."""
        copies = {}
        for name, (original, form) in self._params.items():
            copy = device_of(view(original)).empty(form.shape, dtype_named(form.dtype))
            _copy_into(weights[name], copy)
            copies[name] = like(original, copy)
        return copies


def _copy_into(values: Array, target: Array) -> None:
    device = device_of(target)
    with device.current():
        target[...] = moved_to(device, values)
        device.finish()


def _check_settings(bound: object, wave: object, servers: object, ranks: int) -> None:
    least = {"D": (0 if bound is None else bound, 0), "Nm": (wave, 1), "servers": (servers, 1)}
    for name, (value, lowest) in least.items():
        if not isinstance(value, numbers.Integral) or int(value) < lowest:
            raise HetpsError(f"{name} must be a whole number from {lowest} up, not {value!r}")
    assert isinstance(servers, numbers.Integral)
    if int(servers) >= ranks:
        raise HetpsError(
            f"{count(int(servers), 'server')} and a worker need {int(servers) + 1} ranks, but "
            f"the job has {ranks}; launch with mpirun -n {int(servers) + 1} or more"
        )


def _views(params: Mapping[str, Any]) -> dict[str, Array]:
    if not isinstance(params, Mapping) or not params:
        raise HetpsError("params must be a dict from names to arrays or tensors, and not empty")
    for name in (name for name in params if not isinstance(name, str)):
        raise HetpsError(f"the names in params must be text, and {name!r} is not; use str(name)")
    # Sorted, so that ranks may list them in any order.
    return {builtin(name): view(params[name]) for name in sorted(params)}


def _checked_buffers(buffers: Iterable[str], params: Mapping[str, Array]) -> list[str]:
    if isinstance(buffers, str) or not isinstance(buffers, Iterable):
        raise HetpsError(f"buffers must be a list of names in params, not {buffers!r}")
    names = [builtin(name) for name in buffers]
    for name in (name for name in names if not isinstance(name, str) or name not in params):
        raise HetpsError(f"buffers must be names in params, and {name!r:.80} is not one")
    if set(names) == params.keys():
        raise HetpsError("every name in params is in buffers; leave the weights out of buffers")
    return sorted(set(names))


def _check_overlaps(weights: Mapping[str, Array], targets: Mapping[str, Array]) -> None:
    """One array may take two names' values only if they are equal, as tied weights are."""
    names = list(targets)
    for i, j in devices.overlapping_pairs(list(targets.values())):
        a, b = names[i], names[j]
        tied = view_key(targets[a]) == view_key(targets[b])
        if not (tied and np.array_equal(to_host(weights[a]), to_host(weights[b]), equal_nan=True)):
            raise HetpsError(
                f"out[{a!r}] and out[{b!r}] share memory, which cannot hold both values; give "
                "the server a tied weight under one name, or push the same update for both"
            )


def _view_update(update: Any, form: ArraySpec) -> Array:
    array, summed_as = view(update), accumulator(dtype_named(form.dtype))
    castable = np.can_cast(accumulator(array.dtype), summed_as, "same_kind")
    if array.shape != form.shape or not castable:
        advice = "" if castable else f"; keep each entry's dtype, and {_BUFFER_ADVICE}"
        raise HetpsError(f"it is {form_of(array)}, but the parameter is {form}{advice}")
    return array
