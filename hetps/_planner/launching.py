"""A Slurm script that asks for a planned job's hosts. Once there, the ranks find their roles."""

import math
import shlex
import sys
from collections import Counter, defaultdict
from pathlib import Path

from hetps._core.errors import InputError
from hetps._costmodel.topology import Topology
from hetps._formats.cluster import DeviceKind, Host
from hetps._launch import slurm
from hetps._launch.hosts import PLACEHOLDER
from hetps._planner.plan import SearchResult

# SIGUSR1 comes two minutes before the time limit. With --no-kill, the job outlives a node.
_SURVIVAL = ("--requeue", "--signal=USR1@120", "--open-mode=append", "--no-kill")
_RESTARTS = 3

_GIB = 1 << 30
_PER_RANK = 2 * _GIB  # For Python, its libraries and the data.
_MARGIN = 1.25  # On a stage's predicted memory.


def sbatch(found: SearchResult, path: Path, cluster: Path | None) -> str:
    """A heterogeneous job, with a component for each type of host. `path` is the planned job's."""
    job, topology, kinds = found.job, found.topology, defaultdict(list)
    for worker in job.workers:
        for host, kind in zip(worker.each("hosts"), worker.each("kinds"), strict=True):
            kinds[host].append(topology.kinds[kind])

    _check_distinct(kinds, topology)

    # As few components as can be: Slurm lets a job outlive a node only if each has several.
    alike, ranks, memory = defaultdict(list), Counter(job.hosts), _host_memory(found)
    for name in ranks:
        host = topology.hosts[name]
        alike[host.cores, _requirements(host, kinds[name])].append(name)
    components = []
    for (cores, requirements), names in alike.items():
        tasks, size = max(ranks[name] for name in names), max(memory[name] for name in names)
        cpus = max(1, cores // tasks) if cores else 2
        counts = f"--nodes={len(names)}", f"--ntasks-per-node={tasks}", f"--cpus-per-task={cpus}"
        components.append([*counts, f"--mem={math.ceil(size / _GIB)}G", *requirements])
    options = [option for each in components for option in ("hetjob", *each, *_SURVIVAL)][1:]
    srun = [sys.executable, "-Pm", "hetps._launch.srun", *map(",".join, alike.values())]
    restarts = [f"--restarts={_RESTARTS}", f"--launcher={shlex.join(srun)} {PLACEHOLDER}"]
    restarts += [f"--cluster={cluster.absolute()}"] if cluster else []
    train = slurm.command("train", path.absolute(), "--resume", *restarts)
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
        f'{train} --out "$run" "$@" && exit',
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


def _requirements(host: Host, kinds: list[DeviceKind]) -> tuple[str, ...]:
    """The options that pick a node such as `host`, for those devices."""
    gpus = Counter(kind.gres or "gpu" for kind in kinds if kind.device == "cuda")
    gres = ",".join(f"{name}:{number}" for name, number in sorted(gpus.items()))
    options = {"gres": gres, "constraint": host.constraint, "partition": host.partition}
    return tuple(f"--{option}={value}" for option, value in options.items() if value)


def _host_memory(found: SearchResult) -> dict[str, float]:
    """The bytes that each host needs, in the job's order. Every rank may build the whole model."""
    best, topology = found.ranking[0], found.topology
    weights = float(topology.profile.columns["weights"].sum())
    needs = {
        host: ranks * (_PER_RANK + weights) for host, ranks in Counter(found.job.hosts).items()
    }
    needs[next(iter(needs))] += 3 * weights  # Rank 0 evaluates, and collects checkpoints.
    for host in best.servers.hosts:
        needs[host] += (2 + len(best.fits)) * weights / len(best.servers.hosts)
    for fit in best.fits:
        for stage, need in zip(fit.placements, fit.needs, strict=True):
            for device in stage.members:
                needs[device.host] += (
                    _MARGIN * need * (topology.costs_of(device).kind.device == "cpu")
                )
    return needs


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
