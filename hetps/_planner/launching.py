"""Files that ask a launcher for a planned job's hosts. Once there, the ranks find their roles."""

import re
import shlex
from collections import Counter, defaultdict
from itertools import groupby
from pathlib import Path

from hetps._core.errors import InputError
from hetps._costmodel.topology import Topology
from hetps._formats.cluster import DeviceKind
from hetps._formats.job import Job
from hetps._launch import slurm

# SIGUSR1 comes two minutes before the time limit.
_REQUEUE = ("--requeue", "--signal=USR1@120", "--open-mode=append")


def host_file(job: Job) -> str:
    """A line for each rank, which MPICH, Open MPI and Slurm all read alike."""
    for host in (host for host in job.hosts or () if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", host)):
        raise InputError(f"{host!r} is no host's name, so there is no host file; mend the hosts.")
    return "".join(f"{host}\n" * ranks for host, ranks in Counter(job.hosts).items())


def sbatch(job: Job, topology: Topology, path: Path) -> str:
    """A heterogeneous job, with a component for each type of host."""
    kinds = defaultdict(list)
    for worker in job.workers:
        for host, kind in zip(worker.each("hosts"), worker.each("kinds"), strict=True):
            kinds[host].append(topology.kinds[kind])

    _check_distinct(kinds, topology)

    def options_for(name: str, ranks: int) -> tuple[str, ...]:
        host = topology.hosts[name]
        gpus = Counter(kind.gres or "gpu" for kind in kinds[name] if kind.device == "cuda")
        options = {
            "ntasks-per-node": ranks,
            "gres": ",".join(f"{gres}:{number}" for gres, number in sorted(gpus.items())),
            "constraint": host.constraint,
            "partition": host.partition,
        }
        return tuple(f"--{option}={value}" for option, value in options.items() if value)

    wanted = [options_for(*host) for host in Counter(job.hosts).items()]
    components = [
        [f"--nodes={len([*alike])}", *options]
        for options, alike in groupby(sorted(wanted, key=wanted.index))
    ]
    options = [option for each in components for option in ("hetjob", *each, *_REQUEUE)][1:]
    groups = f" --het-group=0-{len(components) - 1}" * (len(components) > 1)
    train = slurm.command("train", path.absolute(), "--resume")
    commands = [
        f"run={shlex.quote(f'runs/{path.stem}-')}$SLURM_JOB_ID before=",
        "for word; do",
        "  if [[ $before == --out || $word == --out=* ]]; then run=${word#--out=}; fi",
        "  before=$word",
        "done",
        'summary="$run/summary.json"',
        """stamp() { stat -c '%i %y' -- "$summary" 2>/dev/null || true; }""",
        r"""field() { sed -n "s/.*\"$1\": \"\?\([a-z0-9]*\).*/\1/p" < "$summary"; }""",
        "# A summary from an earlier attempt says nothing about this one.",
        "earlier=$(stamp)",
        "# On SIGTERM, wait for the checkpoint. Slurm itself requeues a job that it pre-empts.",
        "ended=; trap ended=1 TERM",
        f'{slurm.SRUN}{groups} {train} --out "$run" "$@" && exit',
        "status=$?",
        'if [[ $ended || ! -f $summary || $(stamp) == "$earlier" ]]; then exit "$status"; fi',
        "# Without a new checkpoint, the next attempt would get no further.",
        "saved=$(field checkpoint) resumed=$(field resumed_from)",
        "if [[ $(field stopped) == interrupted && ${saved:-0} -gt ${resumed:-0} ]]; then",
        '  scontrol requeue "$SLURM_JOB_ID"',
        "fi",
        'exit "$status"',
    ]
    return slurm.script(path.stem, options, commands)


def _check_distinct(kinds: dict[str, list[DeviceKind]], topology: Topology) -> None:
    """Unless all are the same hardware, Slurm must be told which the plan means."""
    if len({kind.hardware or (kind.device, kind.flops) for kind in topology.kinds.values()}) == 1:
        return
    for name, here in kinds.items():
        host = topology.hosts[name]
        for kind in (kind for kind in here if not (kind.gres or host.constraint or host.partition)):
            raise InputError(
                f"Slurm could not tell {kind.name} from the other kinds, so there is no script. In "
                f'the cluster file, give the kind a gres such as "gpu:a100", or host {name} a '
                "constraint or a partition; `sinfo -o '%N %G %f %P'` lists them."
            )
