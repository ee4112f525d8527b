"""What long and wide runs take: memory, the audit's time, checkpoints, and CPU while waiting.

python benchmarks/training_resources.py [long] [wide] [checkpoints] [waiting]

Linux only. All four take about 10 minutes.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tables import heading, row

from processes import ranks_under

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


HETPS = [sys.executable, "-m", "hetps"]


@contextlib.contextmanager
def watched(*settings):
    """Yields the run's folder, and per rank samples of the time, its CPU seconds and its MiB."""
    samples = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.toml").write_text(JOB)
        command = [*HETPS, "train", "job.toml", "--out=run", *(f"--set={s}" for s in settings)]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as job:
            while job.poll() is None:
                training = not Path(folder, "run/summary.json").exists()
                for rank, process in ranks_under(job.pid) if training else ():
                    with contextlib.suppress(OSError, IndexError):
                        ticks = sum(map(int, (process / "stat").read_text().split()[13:15]))
                        held = (process / "status").read_text().split("VmRSS:")[1].split()[0]
                        cpu = ticks / os.sysconf("SC_CLK_TCK")
                        samples.setdefault(rank, []).append(
                            (time.monotonic(), cpu, int(held) / 1024)
                        )
                time.sleep(0.25)
        if job.returncode:
            raise SystemExit("the job failed")
        yield Path(folder, "run"), dict(sorted(samples.items()))


def seconds_of(*words):
    start = time.perf_counter()
    subprocess.run([*HETPS, *map(str, words)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def long():
    heading(
        "minibatches of each worker",
        "audit, s",
        "report, s",
        "report, kB",
        "MiB a fifth in, and at the end",
    )
    for steps in (25_000, 100_000):
        settings = (f"train.steps={steps}", "checkpoint.every_steps=5000", "model.sizes=[64,64,10]")
        with watched(*settings) as (run, samples):
            audit = seconds_of("audit", run)
            report = seconds_of("report", run, "--out", run / "again.html")
            held = (
                f"{each[len(each) // 5][2]:.1f}, {each[-3][2]:.1f}" for each in samples.values()
            )
            size = (run / "report.html").stat().st_size // 1000
            row(f"{steps:,}", f"{audit:.1f}", f"{report:.1f}", size, "; ".join(held))


def wide():
    start = time.perf_counter()
    settings = (
        "worker.count=8",
        "train.steps=200",
        "checkpoint.every_steps=50",
        "optimizer.lr=0.02",
    )
    with watched(*settings) as (run, samples):
        took = time.perf_counter() - start
        seconds_of("audit", run, "--replay")
        print(f"\n{len(samples)} ranks ended after {took:.0f} s, and passed the audit with replay")


def checkpoints():
    """One a minute costs less than the machine's noise, so it is measured sixty times as often."""
    settings = ["model.sizes=[64,2048,2048,10]", "optimizer.name=adam", "train.max_seconds=15"]
    settings += ["train.steps=1000000", "train.eval_every=1000000"]
    saving, costs = [f"checkpoint.every_minutes={1 / 60}", "checkpoint.keep=99"], []
    heading(
        "samples/s without", "with one a second", "checkpoints", "MB each", "seconds lost to each"
    )
    for _ in range(4):
        with watched(*settings) as (run, _):
            plain = json.loads((run / "summary.json").read_text())["samples_per_second"]
        with watched(*settings, *saving) as (run, _):
            summary = json.loads((run / "summary.json").read_text())
            saved = [*run.glob("checkpoints/*")]
            size = sum(path.stat().st_size for path in saved[0].iterdir()) / 1e6
        during = len(saved) - 1  # The last comes after the clock has stopped.
        costs.append((summary["seconds"] - summary["samples"] / plain) / during)
        row(
            f"{plain:.0f}",
            f"{summary['samples_per_second']:.0f}",
            during,
            f"{size:.0f}",
            f"{costs[-1]:.2f}",
        )
    print(f"\none a minute costs {statistics.median(costs) / 60:.2%} (median)")


def waiting():
    print(
        "\nshare of a core while a worker that is emulated 3,000 times slower holds everyone back"
    )
    with watched("train.steps=8", "worker.1.slowdown=3000") as (_, by_rank):
        for rank, samples in by_rank.items():
            (start, cpu_start, _), (end, cpu_end, _) = (
                samples[n * len(samples) // 3] for n in (1, 2)
            )
            print(
                f"  rank {rank}: {(cpu_end - cpu_start) / (end - start):.1%} of {end - start:.1f} s"
            )


PARTS = {part.__name__: part for part in (long, wide, checkpoints, waiting)}
for name in sys.argv[1:] or PARTS:
    PARTS[name]()
