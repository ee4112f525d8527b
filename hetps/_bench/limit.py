"""Measures what the hardware allows, so that a collective's bandwidth can be judged against it."""

from collections.abc import Iterable

import numpy as np

from hetps._bench.links import LinkProber, flow_rates
from hetps._bench.measure import TimingSettings, alternate
from hetps._bench.results import Limit, bus_factor
from hetps._bench.workload import Bound
from hetps._comm.communicator import Communicator
from hetps._core.devices import HOST, Device


def measure_limit(
    comm: Communicator, device: Device, collective: str, sizes: Iterable[int]
) -> Limit:
    """The algbw of a memory copy on one host, or else of the slowest link between hosts."""
    hosts = comm._dispatcher.transport.hosts
    leaders = [hosts.index(host) for host in dict.fromkeys(hosts)]
    if len(leaders) == 1:
        rates = {size: copy_rate(comm, device, size) for size in sizes}
        return Limit("a memory copy on every rank at once", rates)
    prober = LinkProber.of(comm)
    # Round the hosts in turn, so that no two transfers share a link.
    flows = zip(leaders, [*leaders[1:], leaders[0]], strict=True)
    rate = min(flow_rates(comm, prober, [flow])[0] for flow in flows)
    algbw = rate / bus_factor(collective, len(leaders))
    return Limit(f"the slowest link between hosts, {rate:.3g} GB/s", dict.fromkeys(sizes, algbw))


def copy_rate(comm: Communicator, device: Device, size: int) -> float:
    """The GB/s of a memory copy that all ranks make at once."""
    # Half a page out of step: some CPUs copy many times slower between equal offsets in a page.
    gap = (2048 - size) % 4096
    memory = device.put(np.ones(2 * size + gap, np.uint8))
    source, target = memory[:size], memory[size + gap :]

    def copy_on_gpu() -> None:
        target[...] = source
        comm._dispatcher.settle(device)

    copy: Bound = (copy_on_gpu, ())
    if device is HOST:
        copy = (target.data.__setitem__, (slice(None), source.data))
    (timing,) = alternate(comm, [copy], TimingSettings(seconds=0))
    return size / timing.time_us / 1e3
