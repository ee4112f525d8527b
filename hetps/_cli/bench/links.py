"""`hetps bench links`: times every pair of ranks, and names the slow links."""

import argparse

from hetps._bench.links import blame, slow_links, survey
from hetps._cli.bench.output import facts, save, say, transfer_paths
from hetps._comm.communicator import Communicator
from hetps._core.devices import Device
from hetps._core.errors import HetpsError, InputError, count


def check(args: argparse.Namespace, ranks: int) -> None:
    if ranks < 2:
        raise InputError("one rank has no links; start 2 or more.")


def run(args: argparse.Namespace, comm: Communicator, device: Device) -> None:
    how = "MPI" if device.name == "cpu" else transfer_paths(comm)
    say(f"# Timing {count(comm.size * (comm.size - 1) // 2, 'link')} through {how}")
    result = survey(comm, **facts(comm))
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

    odd = slow_links(result)
    missed = [] if args.expect is None else slow_links(result, args.expect)
    say(*(f"# Verdict: {finding}" for finding in blame(result, missed or odd)))
    if missed:
        raise HetpsError(f"{count(len(missed), 'link')} fell short of {args.expect:g} GB/s.")
    if not odd and args.expect is not None:
        say(f"# Verdict: OK, every link reaches {args.expect:g} GB/s")
    elif not odd:
        say("# Verdict: OK, no link is much slower than others of its kind; --expect sets a floor")
