"""`hetps bench accept`: every test of a cluster, with one verdict, a JSON file and a page."""

import argparse
import datetime
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from hetps._bench import inventory, reading, results
from hetps._bench.acceptance import Acceptance, Figure, overall_figures
from hetps._bench.diagnosis import ONLY_LINK
from hetps._bench.findings import Finding, suspect_ranks, verdict
from hetps._bench.gates import regressions
from hetps._bench.hosts import measure_hosts
from hetps._bench.links import LinkProber, LinkSurvey, flow_rates, rail_rounds, ranks_by_host
from hetps._bench.measure import timings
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

_Baseline = tuple[dict[str, Figure], int]
"""Its figures, and the size of its soak or 0."""


def check(args: argparse.Namespace, ranks: int) -> None:
    links.check(args, ranks)
    if args.json or args.impl or "all" in (args.op, args.datatype, args.root):
        raise InputError("accept times hetps with one op and type, and writes into --out DIR.")
    if not args.check:
        raise InputError("accept checks every result; leave out -c 0.")
    if args.tolerance is not None and not args.baseline:
        raise InputError("--tolerance needs a --baseline to compare with.")
    for name in _COLLECTIVES:
        _cases(args, name, ranks)


def check_files(args: argparse.Namespace) -> None:
    if args.baseline:
        _stored(args.baseline)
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
    mine = dispatcher.together(lambda: _baseline(args, hosts) if is_first_rank() else ({}, 0))
    baseline, soak_size = dispatcher.share("baseline", mine, _Baseline)[0]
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
    findings += [each for each in survey.findings if not (baseline and each == ONLY_LINK)]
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
        case = _cases(args, "all_reduce", comm.size, device)[0]
        length = (soak_size or _soak_size(result)) // case.dtype.itemsize
        result.soak = soak(comm, replace(case, count=length), 60 * args.minutes)
        findings += result.soak.findings(hosts)
    misses = (Finding("fault", text) for text in _misses(args, result, baseline))
    result.findings = [*dict.fromkeys([*findings, *wrong, *misses])]
    result.verdict, result.suspect_ranks = verdict(result.findings), suspect_ranks(result.findings)
    _conclude(args, comm, result)


def _stored(path: Path) -> tuple[LinkSurvey, Acceptance | None]:
    stored = reading.read(path / _JSON if path.is_dir() else path)
    if not stored.links:
        raise InputError(f"{path} is no baseline; name an {_JSON}, or a survey of links.")
    return stored.links, stored.acceptance


def _baseline(args: argparse.Namespace, hosts: Sequence[str]) -> _Baseline:
    def layout(names: Sequence[str], on_cpus: bool) -> str:
        ranks = count(len(names), f"{'CPU' if on_cpus else 'GPU'} rank")
        return f"{ranks} on {count(len({*names}), 'host')}"

    if not args.baseline:
        return {}, 0
    links, rest = _stored(args.baseline)
    before = layout(links.hosts, {*links.devices} <= {"cpu"})
    if before != (now := layout(hosts, args.device == "cpu")):
        raise InputError(f"the baseline had {before}, not {now}; start the same.")
    return overall_figures(links, rest), rest.soak.size if rest and rest.soak else 0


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
        timing = timings(comm, case, binders, replace(flags.timing(args), seconds=0.05), False)[
            "hetps"
        ]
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


def _soak_size(result: Acceptance) -> int:
    """That of the largest all-reduce that is still quick, so that there are many."""
    rows = result.collectives[0].implementations["hetps"]
    quick = (r for r in rows if r.out_of_place.time_us < _SOAK_CALL_US and r.size <= _SOAK_BYTES)
    return max((row.size for row in quick), default=rows[0].size)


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
