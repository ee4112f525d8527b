"""`hetps bench latency` and its siblings: one table, with columns for each implementation."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hetps._bench import microbenchmarks, table
from hetps._bench.results import BenchmarkResults, Row
from hetps._cli.bench import flags
from hetps._cli.bench.cases import sizes
from hetps._cli.bench.output import facts, missing, save, say, transfer_paths
from hetps._comm.communicator import Communicator
from hetps._core.devices import Device
from hetps._core.errors import HetpsError, InputError

OWN_FLAGS = ()

_MOST_BYTES, _WIDTH = 4 << 20, 22


def _implementations(args: argparse.Namespace) -> list[str]:
    return flags.implementations(args, "hetps,mpi", ["hetps", "mpi"])


def _sizes(args: argparse.Namespace) -> Sequence[int]:
    if args.collective == "barrier":
        return [0]
    return [size for size in sizes(args, most=_MOST_BYTES) if size]


def check(args: argparse.Namespace, ranks: int) -> None:
    _implementations(args)
    if ranks < 2 or not _sizes(args):
        raise InputError(f"{args.collective} needs 2 ranks or more, and a size above 0.")
    if (args.op, args.datatype, args.root) != ("sum", "float", "0"):
        raise InputError(f"{args.collective} moves plain bytes; leave out -o, -d and -r.")


def run(args: argparse.Namespace, comm: Communicator, device: Device) -> None:
    absent = missing(asked := _implementations(args), comm)
    if not (names := [name for name in asked if name not in absent]):
        raise InputError(f"{asked[0]} cannot run, since {absent[asked[0]]}.")
    results = BenchmarkResults(
        collective=args.collective,
        ranks=comm.size,
        transport=transfer_paths(comm),
        implementations={},
        missing=absent,
        **facts(comm),
    )
    settings = replace(flags.timing(args), blocking=True)
    if args.collective in ("latency", "bandwidth", "message_rate"):  # Some ranks may be idle.
        settings = replace(settings, average=max)
    say(*table.preamble(results))
    for size in _sizes(args):
        rows = dict(microbenchmarks.measure(comm, args.collective, names, size, device, settings))
        cells = dict(cell for name in names for cell in _cells(args.collective, name, rows))
        if not results.implementations:
            say(f"# {'size (B)':>10}" + "".join(f"{head:>{_WIDTH}}" for head in cells))
        say(f"{size:>12}" + "".join(f"{value:>{_WIDTH}.2f}" for value in cells.values()))
        for label, row in rows.items():
            results.implementations.setdefault(label, []).append(row)
    save(comm, args.json, results)
    if wrong := [label for label in results.implementations if results.count_wrong(label)]:
        raise HetpsError(f"some results were wrong, of {', '.join(wrong)}.")


def _cells(benchmark: str, name: str, rows: dict[str, Row]) -> Iterator[tuple[str, float]]:
    """One implementation's headings and figures."""
    own = {label: row for label, row in rows.items() if label.split()[0] == name}
    times = [row.out_of_place.time_us for row in own.values()]
    if benchmark == "bandwidth":
        for label, row in own.items():
            yield f"{label} (MB/s)", 1e3 * row.algbw(row.out_of_place)
    elif benchmark == "message_rate":
        yield f"{name} (messages/s)", 1e6 / times[0]
    else:
        yield f"{name} (us)", times[0]
    if benchmark == "overlap":
        pure, computing, both = times
        yield f"{name} overlap (%)", 100 * min(1, max(0, 1 - (both - computing) / pure))
