"""The staples of the OSU benchmarks, for hetps and for MPI's own calls.

Point-to-point ones run between the first rank and the last. `message_rate` pairs each rank of the
first half with one of the second.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hetps._bench.measure import TimingSettings, alternate
from hetps._bench.results import Row, Timing
from hetps._bench.workload import Bound
from hetps._comm.communicator import Communicator
from hetps._comm.transport.world import load_mpi, world
from hetps._core.devices import Array, Device, to_host

_WINDOW, _WINDOW_BYTES = 64, 64 << 20
_PERIOD = 251


class Trial(NamedTuple):
    """A call that stands for so many `operations`. It should leave `expected` in `out`."""

    call: Bound
    operations: int = 1
    out: Array | None = None
    expected: Array | None = None


class _Setup(NamedTuple):
    """One implementation at one size."""

    comm: Communicator
    is_mpi: bool
    size: int
    device: Device

    def pattern(self, rank: int) -> Array:
        return np.resize(np.random.default_rng(rank).integers(1, 99, _PERIOD, np.uint8), self.size)

    def buffers(self) -> tuple[Array, Array]:
        arrays = self.pattern(self.comm.rank), np.zeros(self.size, np.uint8)
        return self.device.put(arrays[0]), self.device.put(arrays[1])


def _nothing() -> None:
    pass


def _barrier(setup: _Setup) -> dict[str, Trial]:
    return {"": Trial((world().Barrier if setup.is_mpi else setup.comm.barrier, ()))}


def _latency(setup: _Setup) -> dict[str, Trial]:
    comm, (x, out) = setup.comm, setup.buffers()
    if comm.rank not in (0, comm.size - 1):
        return {"": Trial((_nothing, ()), 2)}
    peer = comm.size - 1 - comm.rank
    send, receive = partial(comm.send, x, peer), partial(comm.recv, peer, out)
    if setup.is_mpi:
        byte = load_mpi().BYTE
        send, receive = (
            partial(world().Send, (x, byte), peer),
            partial(world().Recv, (out, byte), peer),
        )
    first, second = (receive, send) if comm.rank else (send, receive)

    def ping_pong() -> None:
        first()
        second()

    return {"": Trial((ping_pong, ()), 2, out, setup.pattern(peer))}


def _window(setup: _Setup, flows: Sequence[tuple[int, int]]) -> Trial:
    """Each sender sends many messages without waiting, and then waits for one short answer."""
    comm, (x, out), answer = setup.comm, setup.buffers(), np.zeros(1, np.uint8)
    window = range(max(1, min(_WINDOW, _WINDOW_BYTES // setup.size)))
    to = [b for a, b in flows if a == comm.rank]
    sources = [a for a, b in flows if b == comm.rank]
    mpi, plain = load_mpi(), world()

    def by_hetps() -> None:
        for _ in window:
            for peer in to:
                comm.send(x, peer)
            for peer in sources:
                comm.recv(peer, out)
        for peer in sources:
            comm.send(answer, peer, 1)
        for peer in to:
            comm.recv(peer, answer, 1)

    def by_mpi() -> None:
        requests = [plain.Irecv((out, mpi.BYTE), peer, 0) for peer in sources for _ in window]
        requests += [plain.Isend((x, mpi.BYTE), peer, 0) for peer in to for _ in window]
        mpi.Request.Waitall(requests)
        requests = [plain.Isend(b"", peer, 1) for peer in sources]
        mpi.Request.Waitall(requests + [plain.Irecv(answer, peer, 1) for peer in to])

    checked = (out, setup.pattern(sources[0])) if sources else ()
    return Trial((by_mpi if setup.is_mpi else by_hetps, ()), len(window) * len(flows), *checked)


def _bandwidth(setup: _Setup) -> dict[str, Trial]:
    there, back = (0, setup.comm.size - 1), (setup.comm.size - 1, 0)
    ways = {"": [there], "back": [back], "both": [there, back]}
    return {name: _window(setup, flows) for name, flows in ways.items()}


def _message_rate(setup: _Setup) -> dict[str, Trial]:
    half = setup.comm.size // 2
    return {"": _window(setup, [(rank, rank + half) for rank in range(half)])}


def _all_to_allv(setup: _Setup) -> dict[str, Trial]:
    """A rank's blocks have lengths in the ratio 1 : 2 : ... : ranks, in an order of its own."""
    comm, (x, out), ranks = setup.comm, setup.buffers(), range(setup.comm.size)
    edges = np.cumsum([0, *(n + 1 for n in ranks)]) * setup.size // sum(n + 1 for n in ranks)

    def counts(rank: int) -> list[int]:
        return [*map(int, np.roll(np.diff(edges), -rank))]

    own = counts(comm.rank)  # What it sends to a rank is as long as what it gets from it.
    blocks = (setup.pattern(n)[sum(counts(n)[: comm.rank]) :][: own[n]] for n in ranks)
    call: Bound = comm.all_to_all, (x, 0, 0, out, "auto", own)
    if setup.is_mpi:
        call = world().Alltoallv, ([x, own, load_mpi().BYTE], [out, own, load_mpi().BYTE])
    return {"": Trial(call, 1, out, np.concatenate([*blocks]))}


def _overlap(setup: _Setup) -> dict[str, Trial]:
    """A non-blocking all-reduce alone; a fixed amount of work that takes as long; and both."""
    comm, patterns = setup.comm, [setup.pattern(rank) for rank in range(setup.comm.size)]
    (x, out), matrix, op = setup.buffers(), np.ones((48, 48)), load_mpi().MAX

    def start() -> Callable[[], Any]:
        if setup.is_mpi:
            return world().Iallreduce(x, out, op).Wait
        return comm.nonblocking.all_reduce(x, "max", out).wait

    def work(products: int) -> None:
        for _ in range(products):
            matrix @ matrix

    def both(products: int) -> None:
        wait = start()
        work(products)
        wait()

    (pure,) = alternate(comm, [(both, (0,))], TimingSettings(seconds=0, average=max))
    begun = time.perf_counter()
    work(100)
    products = max(1, round(pure.time_us / (time.perf_counter() - begun) / 1e4))
    checked = (1, out, np.max(patterns, axis=0))
    return {
        "": Trial((both, (0,)), *checked),
        "compute": Trial((work, (products,))),
        "overlapped": Trial((both, (products,)), *checked),
    }


MICROBENCHMARKS: dict[str, Callable[[_Setup], dict[str, Trial]]] = {
    "barrier": _barrier,
    "latency": _latency,
    "bandwidth": _bandwidth,
    "message_rate": _message_rate,
    "all_to_allv": _all_to_allv,
    "overlap": _overlap,
}
"""Each gives its variants. The first has no name."""


def measure(
    comm: Communicator,
    name: str,
    implementations: Sequence[str],
    size: int,
    device: Device,
    settings: TimingSettings,
) -> Iterator[tuple[str, Row]]:
    """A row for each variant of each implementation, with the time of one operation."""
    trials = {
        f"{each} {variant}".strip(): trial
        for each in implementations
        for variant, trial in MICROBENCHMARKS[name](
            _Setup(comm, each == "mpi", size, device)
        ).items()
    }
    timings = alternate(comm, [trial.call for trial in trials.values()], settings)
    for (label, trial), timing in zip(trials.items(), timings, strict=True):
        low, high = (each / trial.operations for each in timing.quartiles_us or ())
        wrong = (
            int(comm.all_reduce(np.array(_count_wrong(trial, device)))) if settings.check else None
        )
        one = Timing(timing.time_us / trial.operations, (low, high), wrong)
        yield label, Row(size, size, None, None, -1, one)


def _count_wrong(trial: Trial, device: Device) -> int:
    if trial.out is not None:
        trial.out.fill(0)
    device.finish()
    trial.call[0](*trial.call[1])
    return 0 if trial.out is None else int(np.count_nonzero(to_host(trial.out) != trial.expected))
