"""`hetps bench accept`: every test of a cluster, with one verdict, a JSON file and a page."""

import argparse
import datetime
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from hetps._bench import inventory, reading, results
from hetps._bench.acceptance import Acceptance, Figure, overall_figures
from hetps._bench.findings import Finding, suspect_ranks, verdict
from hetps._bench.gates import regressions
from hetps._bench.hosts import measure_hosts
from hetps._bench.links import LinkProber, flow_rates, rail_rounds, ranks_by_host
from hetps._bench.measure import TimingSettings, timings
from hetps._bench.results import BenchmarkResults
from hetps._bench.soak import soak
from hetps._bench.workload import Case, bind_hetps
from hetps._cli import doctor, options
from hetps._cli.bench import flags, links
from hetps._cli.bench.cases import cases
from hetps._cli.bench.output import facts, say, say_findings
from hetps._comm.communicator import Communicator
from hetps._comm.transport.world import is_first_rank
from hetps._core.devices import HOST, Device
from hetps._core.errors import HetpsError, InputError, count

OWN_FLAGS = ("minutes", "expect", "baseline", "tolerance", "out", *flags.GATES)

_JSON, _PAGE = "accept.json", "report.html"
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
_LONG_CALL_US = 50_000  # Larger sizes would only take longer, at the same rate.
_SOAK_CALL_US, _SOAK_BYTES = 10_000, 1 << 20
_TOLERANCE, _TRIES = 30.0, 3


def check(args: argparse.Namespace, ranks: int) -> None:
    links.check(args, ranks)
    if args.json or args.impl or "all" in (args.op, args.datatype, args.root):
        raise InputError("accept times hetps with one op and type, and writes into --out DIR.")
    if args.tolerance is not None and not args.baseline:
        raise InputError("--tolerance needs a --baseline to compare with.")
    for name in _COLLECTIVES:
        _cases(args, name, ranks)


def check_files(args: argparse.Namespace, ranks: int) -> None:
    _baseline(args, ranks)
    if args.out and any((args.out / name).exists() for name in (_JSON, _PAGE)):
        raise InputError(f"{args.out} has a result already; name another folder with --out.")
    try:
        (args.out or Path("runs")).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write {error.filename}: {error.strerror}; name another --out."
        ) from None


def run(args: argparse.Namespace, comm: Communicator, device: Device) -> None:
    dispatcher, hosts = comm._dispatcher, comm._dispatcher.transport.hosts
    mine = _baseline(args, comm.size) if is_first_rank() else {}
    baseline = dispatcher.share("baseline", mine, dict[str, Figure])[0]
    say(f"# Accepting {count(comm.size, 'rank')} on {count(len({*hosts}), 'host')}")
    by_rank, findings = doctor.examine(comm)
    prober = LinkProber.of(comm)
    survey = links.judged(comm, prober, rail_rounds(hosts), args.expect)
    say("# Timing each host alone")
    kinds = [(each["processor"], each["cores"], each.get("GPU")) for each in by_rank]
    alone, slow_hosts = measure_hosts(comm, device, kinds)
    date = datetime.datetime.now().astimezone().isoformat(" ", "minutes")
    result = Acceptance(
        date=date, inventory=inventory.tally(hosts, by_rank), links=survey, hosts=alone
    )
    # A link with nothing to compare it with can still be judged by a baseline.
    findings += [n for n in survey.findings if n.ranks or n.kind == "fault" or not baseline]
    findings += slow_hosts

    wrong: list[Finding] = []
    for attempt in range(_TRIES):
        say(f"# Timing the bisection and the collectives{', again' * bool(attempt)}")
        result.bisection = max(result.bisection or 0, _bisection(comm, prober)) or None
        timed = [_time(args, comm, device, name) for name in _COLLECTIVES]
        wrong += [_wrong(each) for each in timed if each.count_wrong("hetps")]
        result.collectives = [*map(_better, timed, result.collectives or timed)]
        if not any(_misses(args, result, baseline)):
            break
    if args.minutes:
        say(f"# Soaking for {args.minutes:g} minutes")
        result.soak = soak(comm, _soak_case(args, comm, device, result), 60 * args.minutes)
        findings += result.soak.findings(hosts)
    misses = (Finding("fault", text) for text in _misses(args, result, baseline))
    result.findings = [*dict.fromkeys([*findings, *wrong, *misses])]
    result.verdict, result.suspect_ranks = verdict(result.findings), suspect_ranks(result.findings)
    _conclude(args, comm, result)


def _baseline(args: argparse.Namespace, ranks: int) -> dict[str, Figure]:
    if not args.baseline:
        return {}
    stored = reading.read(args.baseline / _JSON if args.baseline.is_dir() else args.baseline)
    if not stored.links:
        raise InputError(f"{args.baseline} is no baseline; name an {_JSON}, or a survey of links.")
    if stored.acceptance and (before := len(stored.links.hosts)) != ranks:
        raise InputError(f"the baseline had {before} ranks, not {ranks}; start as many.")
    return overall_figures(stored.links, stored.acceptance)


def _bisection(comm: Communicator, prober: LinkProber) -> float:
    by_host = [*ranks_by_host(comm._dispatcher.transport.hosts).values()]
    halves = zip(by_host[: len(by_host) // 2], by_host[len(by_host) // 2 :], strict=False)
    there = [flow for a, b in halves for flow in zip(a, b, strict=False)]
    return min(sum(flow_rates(comm, prober, way)) for way in (there, [(b, a) for a, b in there]))


def _cases(args: argparse.Namespace, name: str, ranks: int, device: Device = HOST) -> list[Case]:
    return cases(args, name, ranks, device=device, factor=16, most=128 << 20)[0]


def _time(
    args: argparse.Namespace, comm: Communicator, device: Device, name: str
) -> BenchmarkResults:
    rows, binders = [], {"hetps": partial(bind_hetps, comm, "auto")}
    for case in _cases(args, name, comm.size, device):
        timing = timings(comm, case, binders, TimingSettings(seconds=0.05), False)["hetps"]
        rows.append(case.row(timing))
        if timing.time_us > _LONG_CALL_US:
            break
    return BenchmarkResults(
        collective=name, ranks=comm.size, implementations={"hetps": rows}, **facts(comm)
    )


def _better(one: BenchmarkResults, other: BenchmarkResults) -> BenchmarkResults:
    """The faster row of each size."""
    rows = (*one.implementations["hetps"], *other.implementations["hetps"])
    slowest_first = sorted(rows, key=lambda row: (row.size, -row.out_of_place.time_us))
    one.implementations["hetps"] = [*{row.size: row for row in slowest_first}.values()]
    return one


def _wrong(result: BenchmarkResults) -> Finding:
    return Finding("fault", f"{result.collective} gave wrong results")


def _misses(
    args: argparse.Namespace, result: Acceptance, baseline: dict[str, Figure]
) -> Iterator[str]:
    for text in flags.gates(args).misses(result.collectives[0], "hetps"):
        yield f"in all_reduce, {text}"
    tolerance = _TOLERANCE if args.tolerance is None else args.tolerance
    yield from regressions(baseline, overall_figures(result.links, result), tolerance)


def _soak_case(
    args: argparse.Namespace, comm: Communicator, device: Device, result: Acceptance
) -> Case:
    """The largest all-reduce that is still quick, so that there are many."""
    rows = result.collectives[0].implementations["hetps"]
    quick = [r for r in rows if r.out_of_place.time_us < _SOAK_CALL_US and r.size <= _SOAK_BYTES]
    return _cases(args, "all_reduce", comm.size, device)[max(0, len(quick) - 1)]


def _conclude(args: argparse.Namespace, comm: Communicator, result: Acceptance) -> None:
    say(*(f"{name:<40}{each}" for name, each in overall_figures(result.links, result).items()))
    say(*([f"# Soak: {result.soak.describe(result.links.hosts)}"] if result.soak else []))
    say_findings(result.findings)

    def save() -> None:
        from hetps._report import acceptance, page  # Matplotlib is slow to import.
        from hetps._train.folder import default_name

        (folder := args.out or default_name("accept")).mkdir(exist_ok=True)
        results.write(folder / _JSON, result)
        title = "Acceptance test"
        options.write(
            folder / _PAGE, page.page(title, acceptance.parts(title, result.links, result))
        )
        say(f"# Wrote {folder / _JSON} and {folder / _PAGE}")

    comm._dispatcher.together(lambda: save() if is_first_rank() else None)
    if faults := sum(each.kind == "fault" for each in result.findings):
        raise HetpsError(f"the cluster is not accepted: {count(faults, 'fault')}.")
