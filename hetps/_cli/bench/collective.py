"""`hetps bench COLLECTIVE`: times implementations of one collective over a range of sizes."""

import argparse
import itertools
import os
import time
from functools import partial
from typing import Any

from hetps._bench import inventory, nccl_json, table
from hetps._bench.limit import measure_limit
from hetps._bench.measure import Binder, measure
from hetps._bench.results import BenchmarkResults
from hetps._bench.workload import PEERS, Case, bind_hetps
from hetps._cli.bench import flags
from hetps._cli.bench.cases import cases, sizes
from hetps._cli.bench.output import facts, missing, save, say, transfer_paths
from hetps._comm.algorithms import registry
from hetps._comm.algorithms.collective import COLLECTIVES
from hetps._comm.communicator import Communicator
from hetps._core.devices import Device
from hetps._core.errors import HetpsError, InputError

OWN_FLAGS = (*flags.GATES, *flags.FOR_COLLECTIVES)

_STAMP = "%Y-%m-%d %H:%M:%S"


def _implementations(args: argparse.Namespace) -> list[str]:
    kind = COLLECTIVES.get(args.collective)
    usual = "hetps,mpi" if args.device == "cpu" else "hetps,nccl" if kind else "hetps"
    known = list(dict.fromkeys(["hetps", *(registry.names(kind) if kind else ()), *PEERS]))
    names = flags.implementations(args, usual, known)
    if "nccl" in names and (args.device == "cpu" or not kind):
        raise InputError("--impl nccl times a collective on GPUs; name one, and add --device cuda.")
    return names


def check(args: argparse.Namespace, ranks: int) -> None:
    cases(args, args.collective, ranks, _implementations(args))


def run(args: argparse.Namespace, comm: Communicator, device: Device) -> None:
    asked, gates, begun = _implementations(args), flags.gates(args), time.strftime(_STAMP)
    absent, gpus = missing(asked, comm), comm._dispatcher.gpus
    names = [name for name in asked if name not in absent]
    # A gate is about the first one, and must not pass on another's figures.
    if not names or (any(each is not None for each in gates) and asked[0] in absent):
        raise InputError(f"{asked[0]} cannot run, since {absent[asked[0]]}.")
    todo, left_out = cases(args, args.collective, comm.size, names, device)
    results = BenchmarkResults(
        collective=args.collective,
        ranks=comm.size,
        shares_gpus=bool(gpus and gpus.routes.shares_gpus),
        transport=transfer_paths(comm),
        implementations={name: [] for name in names},
        missing=absent,
        is_cputime=bool(args.report_cputime),
        **facts(comm),
    )
    say(*table.preamble(results), *(f"# Left out: {reason}" for reason in left_out))
    _print_tables(args, comm, todo, results)
    if not args.shim:
        results.limit = measure_limit(comm, device, args.collective, sorted({n.size for n in todo}))
        say(*table.summary(results))
    save(comm, args.json, results)
    if args.output_file:
        save(comm, args.output_file, _as_nccl_tests(args, comm, results, begun))

    if any(map(results.count_wrong, names)):
        raise HetpsError("some results were wrong; see the column #wrong.")
    if misses := [*gates.misses(results, names[0])]:
        raise HetpsError("; and ".join(misses) + ".")


def _print_tables(
    args: argparse.Namespace, comm: Communicator, todo: list[Case], results: BenchmarkResults
) -> None:
    """In reverse, since parsers take the last table. The first is printed as it is measured."""
    binders: dict[str, Binder] = {
        name: partial(PEERS[name], comm)
        if name in PEERS
        else partial(bind_hetps, comm, "auto" if name == "hetps" else name)
        for name in results.implementations
    }
    live, *later = reversed(binders)
    stamps, settings = bool(args.report_timestamps), flags.timing(args)
    heading = partial(table.heading, results, each_call=bool(args.per_iter_timing), stamps=stamps)
    cycles = itertools.count() if args.run_cycles == 0 else range(args.run_cycles or 1)
    lines: dict[str, list[str]] = {name: [] for name in binders}
    say(*heading(live))
    for case in (case for _ in cycles for case in todo):
        for name, row in measure(comm, case, binders, settings).items():
            results.implementations[name].append(row)
            lines[name].append(table.line(results, row) + f"  {time.strftime(_STAMP)}" * stamps)
        say(lines[live].pop())
    say(*table.footer(results, live))
    for name in later:
        say(*heading(name), *lines[name], *table.footer(results, name))


def _as_nccl_tests(
    args: argparse.Namespace, comm: Communicator, results: BenchmarkResults, begun: str
) -> dict[str, Any]:
    every, factor = sizes(args), args.stepfactor or (1 if args.stepbytes else 4)
    step = {"step_factor": factor} if factor > 1 else {"step_bytes": args.stepbytes or 1 << 20}
    config = {
        "nthreads": 1,
        "ngpus": 1,
        "minimum_bytes": every[0],
        "maximum_bytes": args.maxbytes or every[-1],
        **step,
        "warmup_iters": 5 if args.warmup_iters is None else args.warmup_iters,
        "iterations": args.iters or 20,
        "aggregated_iterations": args.agg_iters,
        "validation": args.check,
        "graph": 0,
        "blocking_collectives": bool(args.blocking),
        "per_iter_timing": bool(args.per_iter_timing),
        "per_iter_skip": args.per_iter_skip or 0,
        "parallel_init": False,
    }
    opening = {
        "start_time": begun,
        "end_time": time.strftime(_STAMP),
        "args": ["hetps", *(word.encode(errors="replace").decode() for word in args.words)],
        "env": [f"{name}={value}" for name, value in inventory.variables().items()],
        "nccl_version": 0,
    }
    processes = comm._dispatcher.share("processes", os.getpid(), int)
    return nccl_json.encode(
        results, next(iter(results.implementations)), processes, config, opening
    )
