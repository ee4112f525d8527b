"""Times each host by itself, and names those that are far slower than others of their kind."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

import msgspec
import numpy as np

from hetps._bench.findings import Finding
from hetps._bench.limit import copy_rate
from hetps._bench.links import ranks_by_host
from hetps._bench.measure import TimingSettings, timings
from hetps._bench.workload import Case, bind_hetps
from hetps._comm.communicator import Communicator
from hetps._core.devices import Device

_COPIED, _REDUCED = 64 << 20, 8 << 20  # Bytes. The copy must not fit in a cache.
_SLOW, _TRIES = 0.5, 3


class HostMeasurement(msgspec.Struct):
    """GB/s of a memory copy, and the algbw of an all-reduce among the host's own ranks."""

    copy: float
    all_reduce: float | None = None


def measure_hosts(
    comm: Communicator, device: Device, kinds: Sequence[Hashable]
) -> tuple[dict[str, HostMeasurement], list[Finding]]:
    """All ranks must call it. Hosts are compared where their ranks have the same `kinds`."""
    hosts = comm._dispatcher.transport.hosts
    ranks, own = ranks_by_host(hosts), comm.split(hosts[comm.rank])
    assert own
    found: dict[str, HostMeasurement] = {}

    def measure(names: Sequence[str]) -> None:
        mine = _measure(own, device) if hosts[comm.rank] in names else None
        comm.barrier()
        results = comm._dispatcher.share("hosts", mine, HostMeasurement | None)
        for name in names:
            new = results[ranks[name][0]]
            assert new
            found[name] = _better(new, found.get(name, new))

    measure([*ranks])
    alike = defaultdict(list)
    for name, numbers in ranks.items():
        alike[tuple(kinds[rank] for rank in numbers)].append(name)
    findings: list[Finding] = []
    for names in alike.values():
        best = _better(*(found[name] for name in names))
        for name in names:
            for _ in range(_TRIES):
                if _shortfalls(found[name], best):
                    measure([name])
            texts = (f"host {name} {words}" for words in _shortfalls(found[name], best))
            findings += [Finding("fault", text, tuple(ranks[name])) for text in texts]
    own.close()
    return found, findings


def _measure(own: Communicator, device: Device) -> HostMeasurement:
    result = HostMeasurement(copy_rate(own, device, _COPIED))
    if own.size > 1:
        case = Case("all_reduce", _REDUCED // 4, np.dtype("float32"), "sum", 0, own.size, device)
        binders = {"": partial(bind_hetps, own, "auto")}
        (timing,) = timings(own, case, binders, TimingSettings(seconds=0), False).values()
        result.all_reduce = _REDUCED / timing.time_us / 1e3
    return result


def _better(*results: HostMeasurement) -> HostMeasurement:
    reducing = (each.all_reduce for each in results if each.all_reduce)
    return HostMeasurement(max(each.copy for each in results), max(reducing, default=None))


def _shortfalls(own: HostMeasurement, best: HostMeasurement) -> list[str]:
    figures = {
        "copies memory": (own.copy, best.copy),
        "all-reduces among its ranks": (own.all_reduce or 0, best.all_reduce or 0),
    }
    return [
        f"{verb} slowly: at most {rate:.3g} GB/s ({rate / most:.0%} of the best such host's "
        f"{most:.3g}), also when repeated alone"
        for verb, (rate, most) in figures.items()
        if rate < _SLOW * most
    ]
