"""`hetps bench --tune`: times every algorithm, and saves the fastest for each size."""

import argparse

from hetps._bench.tune import bands, race
from hetps._bench.workload import TUNABLE
from hetps._cli.bench.cases import cases
from hetps._cli.bench.output import say
from hetps._comm import tuning
from hetps._comm.communicator import Communicator
from hetps._core.devices import Device
from hetps._core.errors import InputError

OWN_FLAGS = ()


def _names(args: argparse.Namespace) -> list[str]:
    return [args.collective] if args.collective else list(TUNABLE)


def check(args: argparse.Namespace, ranks: int) -> None:
    if not set(_names(args)) <= set(TUNABLE):
        raise InputError(
            f"{args.collective} has nothing to tune. Choose from: {', '.join(TUNABLE)}."
        )
    if "all" in (args.op, args.datatype, args.root) or args.json:
        raise InputError(
            "--tune takes one op, type and root, and saves to HETPS_TUNING, not --json."
        )
    for name in _names(args):
        cases(args, name, ranks)


def run(args: argparse.Namespace, comm: Communicator, device: Device) -> None:
    dispatcher, table = comm._dispatcher, {}
    dispatcher.group.tuning = {}  # An earlier tuning must not bias this one.
    key = dispatcher.group.tuning_key(gpu=bool(dispatcher.gpus))
    say(f"# Tuning for {key}; measured, in microseconds, fastest first")
    for name in _names(args):
        measured = {}
        for case, times in race(comm, cases(args, name, comm.size, device=device)[0]):
            measured[case.size] = times
            ranked = (f"{each} {times[each]:.1f}" for each in sorted(times, key=times.__getitem__))
            say(f"{name:<15}{case.size:>10}  {', '.join(ranked)}")
        table[name] = bands(measured)
        say(f"# {name}: " + ", ".join(f"{b.algorithm} from {b.from_bytes} B" for b in table[name]))
    dispatcher.together(lambda: tuning.save(key, table) if comm.rank == 0 else None)
    say(f"# Saved in {tuning.tuning_path()}")
