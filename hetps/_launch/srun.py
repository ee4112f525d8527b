"""The launcher of a planned job's sbatch script, which turns a host file into srun's options.

    python -m hetps._launch.srun a,b c HOST_FILE -n RANKS COMMAND...

A plan's hosts are labels. Here a and b stand for the nodes of the allocation's first component, in
their order, and c for the node of its second.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path


def step(
    components: Sequence[Sequence[str]], hosts: Sequence[str], command: Sequence[str]
) -> list[str]:
    """srun's arguments, to run `command` once for each entry of `hosts`."""
    if unknown := {*hosts}.difference(*components):
        raise SystemExit(
            f"hetps: the allocation has no node for {min(unknown)}; plan the job again."
        )
    parts, is_heterogeneous = [], len(components) > 1
    for number, labels in enumerate(components):
        nodes = _nodes("SLURM_JOB_NODELIST" + f"_HET_GROUP_{number}" * is_heterogeneous)
        by_label = dict(zip(labels, nodes, strict=True))
        if own := [by_label[host] for host in hosts if host in by_label]:
            where = [f"--nodelist={','.join(own)}", "--distribution=arbitrary"]
            # A new plan may put more ranks on a node, and the hosts are probed beside the job.
            size = [f"--nodes={len({*own})}", f"--ntasks={len(own)}", "--overcommit", "--overlap"]
            parts.append([*[f"--het-group={number}"] * is_heterogeneous, *where, *size, *command])
    return [word for part in parts for word in (":", *part)][1:]


def _nodes(variable: str) -> list[str]:
    command = ["scontrol", "show", "hostnames", os.environ[variable]]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()


if __name__ == "__main__":
    *groups, host_file = sys.argv[1 : (end := sys.argv.index("-n"))]
    labelled = [each.split(",") for each in groups]
    words = step(labelled, Path(host_file).read_text().split(), sys.argv[end + 2 :])
    os.environ.pop("SLURM_NTASKS_PER_NODE", None)  # srun would warn that it cannot keep to it.
    mpi = os.environ.get("HETPS_MPI")
    os.execvp("srun", ["srun", *[f"--mpi={mpi}"] * bool(mpi), *words])
