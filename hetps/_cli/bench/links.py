"""`hetps bench links`: times every pair of ranks, and names the slow links."""

import argparse
from functools import partial

from hetps._bench.diagnosis import diagnose
from hetps._bench.findings import verdict
from hetps._bench.links import LinkProber, LinkSurvey, Schedule, flow_rates, rounds, survey
from hetps._cli.bench.output import facts, save, say, say_findings, transfer_paths
from hetps._comm.communicator import Communicator
from hetps._core.devices import Device
from hetps._core.errors import HetpsError, InputError, count

OWN_FLAGS = ("expect",)


def check(args: argparse.Namespace, ranks: int) -> None:
    if ranks < 2:
        raise InputError("one rank has no links; start 2 or more.")


def judged(
    comm: Communicator, prober: LinkProber, schedule: Schedule, expected: float | None
) -> LinkSurvey:
    """The survey of those links, with its findings."""
    how = transfer_paths(comm) if comm._dispatcher.gpus else "MPI"
    links = count(sum(map(len, schedule)), "link")
    say(f"# Timing {links} in {count(len(schedule), 'round')}, through {how}")
    result = survey(comm, prober, schedule, **facts(comm))
    result.findings = diagnose(result, partial(flow_rates, comm, prober), expected)
    return result


def run(args: argparse.Namespace, comm: Communicator, device: Device) -> None:
    schedule = rounds(comm._dispatcher.transport.hosts)
    result = judged(comm, LinkProber.of(comm), schedule, args.expect)
    places = [f"{rank} {host}" for rank, host in enumerate(result.hosts)]
    width = max(map(len, places))
    heads = ("latency (us)", "A>B (GB/s)", "B>A (GB/s)", "both ways")
    say(f"# {'A':<{width}}  {'B':<{width}}" + "".join(f"{head:>14}" for head in heads))
    for link in result.links:
        a, b = (places[rank].ljust(width) for rank in link.ranks)
        rates = "".join(f"{rate:>14.4f}" for rate in (*link.one_way, link.both_ways))
        say(f"  {a}  {b}{link.latency_us:>14.1f}{rates}")
    say(f"# All at once, each rank sent {result.all_at_once:.4f} GB/s")
    save(comm, args.json, result)
    say_findings(result.findings)
    if args.expect is not None and verdict(result.findings) == "failed":
        missed = sum(min(link.one_way) < args.expect for link in result.links)
        raise HetpsError(f"{count(missed, 'link')} fell short of {args.expect:g} GB/s.")
