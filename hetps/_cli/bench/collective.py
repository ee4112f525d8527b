"""`hetps bench COLLECTIVE`: times implementations of one collective over a range of sizes."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from operator import itemgetter

from hetps._bench import table
from hetps._bench.limit import measure_limit
from hetps._bench.measure import Binder, TimingSettings, measure
from hetps._bench.results import BenchmarkResults
from hetps._bench.workload import PEERS, bind_hetps
from hetps._cli.bench.cases import cases
from hetps._cli.bench.output import facts, save, say, transfer_paths
from hetps._comm.algorithms import registry
from hetps._comm.algorithms.collective import COLLECTIVES
from hetps._comm.communicator import Communicator
from hetps._core.devices import Device
from hetps._core.errors import HetpsError, InputError, suggest

_AVERAGES: list[Callable[[list[float]], float]] = [itemgetter(0), statistics.fmean, min, max]


def _implementations(args: argparse.Namespace) -> list[str]:
    kind = COLLECTIVES.get(args.collective)
    usual = "hetps,mpi" if args.device == "cpu" else "hetps,nccl" if kind else "hetps"
    known = list(dict.fromkeys(["hetps", *(registry.names(kind) if kind else ()), *PEERS]))
    names = list(dict.fromkeys(name.strip().lower() for name in (args.impl or usual).split(",")))
    for name in (name for name in names if name not in known):
        raise InputError(f"--impl: {args.collective} has no {name!r}. {suggest(name, known)}")
    if "nccl" in names and (args.device == "cpu" or not kind):
        raise InputError("--impl nccl times a collective on GPUs; name one, and add --device cuda.")
    return names


def _missing(names: list[str], comm: Communicator) -> dict[str, str]:
    """Those of `names` that cannot run on these ranks, each with the reason."""
    gpus, reasons = comm._dispatcher.gpus, {}
    if gpus and not gpus.nccl:
        reasons["nccl"] = gpus.why_no_nccl
    if gpus and not all(info and info.aware for info in gpus.routes.gpus):
        reasons["mpi"] = (
            "this MPI does not say that it takes GPU buffers; if it does take them, set "
            "HETPS_CUDA_AWARE_MPI=1"
        )
    return {name: reasons[name] for name in names if name in reasons}


def check(args: argparse.Namespace, ranks: int) -> None:
    cases(args, args.collective, ranks, _implementations(args))


def run(args: argparse.Namespace, comm: Communicator, device: Device) -> None:
    asked, kind = _implementations(args), COLLECTIVES.get(args.collective)
    missing, gpus = _missing(asked, comm), comm._dispatcher.gpus
    names = [name for name in asked if name not in missing]
    # --min-busbw is about the first one, and must not pass on another's figures.
    if not names or (args.min_busbw is not None and asked[0] in missing):
        raise InputError(f"{asked[0]} cannot run, since {missing[asked[0]]}.")
    todo, left_out = cases(args, args.collective, comm.size, names, device)
    binders: dict[str, Binder] = {
        name: partial(PEERS[name], comm)
        if name in PEERS
        else partial(bind_hetps, comm, "auto" if name == "hetps" else name)
        for name in names
    }
    iterations = (args.iters or 20) * args.agg_iters if args.agg_iters > 1 else args.iters
    average = _AVERAGES[args.average]
    settings = TimingSettings(
        iterations, args.warmup_iters, bool(args.check), average, blocking=bool(args.blocking)
    )
    results = BenchmarkResults(
        collective=args.collective,
        ranks=comm.size,
        shares_gpus=bool(gpus and gpus.routes.shares_gpus),
        transport=transfer_paths(comm),
        implementations={name: [] for name in names},
        missing=missing,
        **facts(comm),
    )
    say(*table.preamble(results), *(f"# Left out: {reason}" for reason in left_out))
    # The first table is printed as it is measured, and the others afterwards.
    say(*table.heading(names[0]))
    for case in todo:
        rows = measure(comm, case, binders, settings, rooted=bool(kind and kind.rooted))
        for name, row in rows.items():
            results.implementations[name].append(row)
        say(table.line(results, rows[names[0]]))
    say(*table.footer(results, names[0]))
    for name in names[1:]:
        lines = (table.line(results, row) for row in results.implementations[name])
        say(*table.heading(name), *lines, *table.footer(results, name))
    sizes = sorted({case.size for case in todo})
    results.limit = measure_limit(comm, device, args.collective, sizes)
    say(*table.summary(results))
    save(comm, args.json, results)

    if any(table.count_wrong(results, name) for name in names):
        raise HetpsError("some results were wrong; see the column #wrong.")
    if (busbw := results.average_busbw(names[0])) < (args.min_busbw or 0):
        raise HetpsError(
            f"the average bus bandwidth of {names[0]} is {busbw:.3g} GB/s, "
            f"below the {args.min_busbw:g} asked for."
        )
