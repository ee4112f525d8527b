"""Each rank's peak memory in a short and a long run, and its CPU use behind a slow worker.

python benchmarks/training_resources.py       (Linux; about a minute)
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = """
[model]
sizes = [64, 256, 256, 10]
[data]
name = "digits"
[train]
batch_size = 32
eval_every = 500
[sync]
D = 1
[[worker]]
devices = ["cpu", "cpu"]
[[worker]]
devices = ["cpu", "cpu"]
"""


def ranks_under(pid):
    """The /proc folders of the ranks that a process has started."""
    with contextlib.suppress(OSError):
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                variables = Path(f"/proc/{child}/environ").read_bytes().split(b"\0")
                names = (b"PMI_RANK=", b"OMPI_COMM_WORLD_RANK=")
                for variable in (each for each in variables if each.startswith(names)):
                    yield int(variable.partition(b"=")[2]), Path(f"/proc/{child}")
                yield from ranks_under(child)


def watch(*settings):
    """Per rank: samples of the time, its CPU seconds and its peak MiB."""
    samples = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.toml").write_text(JOB)
        command = [sys.executable, "-m", "hetps", "train", "job.toml"]
        command += [f"--set={setting}" for setting in settings]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as job:
            while job.poll() is None:
                for rank, process in ranks_under(job.pid):
                    with contextlib.suppress(OSError, IndexError):
                        ticks = sum(map(int, (process / "stat").read_text().split()[13:15]))
                        peak = (process / "status").read_text().split("VmHWM:")[1].split()[0]
                        sample = (
                            time.monotonic(),
                            ticks / os.sysconf("SC_CLK_TCK"),
                            int(peak) / 1024,
                        )
                        samples.setdefault(rank, []).append(sample)
                time.sleep(0.1)
    if job.returncode:
        raise SystemExit("the job failed")
    return dict(sorted(samples.items()))


short, long = watch("train.steps=2000"), watch("train.steps=20000")
print("peak resident memory in MiB, measured; rank 0 also draws the report")
for rank in short:
    before, after = short[rank][-1][2], long[rank][-1][2]
    print(
        f"  rank {rank}: {before:.1f} at 2,000 steps, {after:.1f} at 20,000: {after / before:.2f}x"
    )

print("share of a core while a worker that is emulated 3,000 times slower holds everyone back")
for rank, samples in watch("train.steps=8", "worker.1.slowdown=3000").items():
    (start, cpu_start, _), (end, cpu_end, _) = (
        samples[len(samples) // 3],
        samples[2 * len(samples) // 3],
    )
    print(f"  rank {rank}: {(cpu_end - cpu_start) / (end - start):.1%} over {end - start:.1f} s")
