"""Measure a job's layers and links on its real ranks, and write a cluster file."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from hetps._cli import describe, options, values
from hetps._comm.transport.world import launcher
from hetps._formats import toml
from hetps._formats.cluster import Cluster, LinkSpeed
from hetps._formats.job import Job
from hetps._launch.launcher import launch
from hetps._planner.profiler.run import profile
from hetps._train import job_file
from hetps._train.prepare import prepare

_MARK = "# Measured by `hetps profile`, which replaces this file if it still has this line.\n"
_NOTE = "# A kind's times leave out its slowdown. Each list has a figure for each batch size.\n"
_ASSUMED = "a host's `inside` link is measured only if the job has two ranks on it"


def _batch_sizes(text: str) -> list[int]:
    return [*map(values.whole_number(1), text.replace(",", " ").split())]


def add(parser: options.Parser) -> None:
    options.add_job(parser)
    parser.option("--out", "FILE", Path, "(default: %(default)s)", default="cluster.toml")
    default = "(default: a sixteenth of the job's largest, a quarter, all of it, and twice it)"
    parser.option("--batch-sizes", "A,B", _batch_sizes, default, default=[])


def run(args: argparse.Namespace) -> int:
    def load() -> Job:
        options.check_free(args.out, _MARK)
        return job_file.load(args.job, args.set)

    if not launcher():
        return launch(prepare(load())[0].job.ranks, args.words)
    if cluster := profile(load, args.batch_sizes):
        note = _NOTE + f"# Assumed: {_ASSUMED}.\n" * any(host.assumed for host in cluster.host)
        text = _MARK + note + toml.dumps(toml.without_defaults(cluster))
        print(*_summary(cluster), options.write(args.out, text), sep="\n")
        print(f"next: hetps plan {args.job} --cluster {args.out}")
    return 0


def _summary(cluster: Cluster) -> Iterator[str]:
    rows = [("kind", "devices", "memory", "samples/s, forward and backward")]
    for kind in cluster.kind:
        devices, speed = sum(host.devices.count(kind.name) for host in cluster.host), "modelled"
        if profile := kind.profile:
            size, layers = profile.batch_sizes[-1], (profile.stage, *profile.layer)
            seconds = (
                kind.slowdown * sum(n.forward_ms[-1] + n.backward_ms[-1] for n in layers) / 1e3
            )
            label = "measured" if kind.slowdown == 1 else "emulated"
            speed = f"{size / seconds:,.0f} in batches of {size} ({label})"
        rows.append((kind.name, str(devices), str(kind.memory), speed))
    yield from describe.table(rows)

    def words(link: LinkSpeed | None, assumed: bool = False) -> str:
        if not link:
            return "not measured"
        return f"{link.bandwidth}, {link.latency} ({'assumed' if assumed else 'measured'})"

    hosts = [(h.name, words(h.inside, bool(h.assumed)), words(h.network)) for h in cluster.host]
    yield from describe.table([("host", "inside", "network"), *hosts])
    for link in cluster.link:
        yield f"between {' and '.join(link.between)} only {words(link)}"
    if any(host.assumed for host in cluster.host):
        yield f"note: {_ASSUMED}"
