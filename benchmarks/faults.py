"""Kills a random rank at a random moment, and checks that the run ends as if it had not happened.

python benchmarks/faults.py [KILLS] [SEED]       (Linux; 100 kills take about 15 minutes)

Every other kill waits until a checkpoint is being written. The others fall anywhere from the start
of the ranks to the writing of the report.
"""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tables import heading, row

from processes import environment_of, ranks_under

JOB = """
model = { sizes = [64, 256, 128, 10] }
data = { name = "digits" }
train = { steps = 200, batch_size = 32 }
optimizer = { name = "adam" }
checkpoint = { every_steps = 20 }
worker = [{ devices = ["cpu", "cpu"] }, { devices = ["cpu"] }]
"""
METHODS = {  # With the ranks, and whether every run gives the same bits.
    "deterministic wsp": (4, True, ["sync.deterministic=true", "sync.D=1"]),
    "bsp with 2bw": (3, True, ["pipeline.schedule=2bw"]),
    "asp": (4, False, ["sync.mode=asp"]),
}
HETPS = [sys.executable, "-m", "hetps"]
HANG_SECONDS = 120


@contextlib.contextmanager
def training(settings):
    """Yields the process and its folder, which is also its only place for temporary files."""
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("job.toml").write_text(JOB)
        (folder / "tmp").mkdir()
        command = [*HETPS, "train", "job.toml", "--out=run", "--restarts=1"]
        with (
            (folder / "log").open("wb") as log,
            subprocess.Popen(
                [*command, *(f"--set={setting}" for setting in settings)],
                cwd=folder,
                env=os.environ | {"TMPDIR": f"{folder}/tmp"},
                stdout=log,
                stderr=log,
            ) as job,
        ):
            try:
                yield job, folder
            finally:
                job.kill()


def started(job, ranks):
    while len(found := dict(ranks_under(job.pid))) < ranks and job.poll() is None:
        time.sleep(0.005)
    return found


def undisturbed(ranks, settings):
    """The weights, and the seconds that the ranks lived."""
    with training(settings) as (job, folder):
        started(job, ranks)
        start = time.monotonic()
        assert job.wait(HANG_SECONDS) == 0, (folder / "log").read_text()
        return (folder / "run/weights.safetensors").read_bytes(), time.monotonic() - start


def leftovers(folder, shared_before):
    mark = f"TMPDIR={folder}/tmp".encode()
    found = [process for process in Path("/proc").glob("[0-9]*") if mark in environment_of(process)]
    found += [*(folder / "tmp").iterdir(), *folder.glob("run/**/*draft*"), *folder.glob("run/.*")]
    return [*found, *set(Path("/dev/shm").iterdir()) - shared_before]


def trial(ranks, settings, weights, seconds, rng, while_saving):
    """What came of one kill; None if the job was over first."""
    shared = set(Path("/dev/shm").iterdir())
    with training(settings) as (job, folder):
        processes, victim = started(job, ranks), rng.randrange(ranks)
        time.sleep(rng.uniform(0, seconds * (0.6 if while_saving else 1)))
        draft = folder / "run/checkpoints/draft"
        while while_saving and job.poll() is None and not draft.exists():
            time.sleep(2e-4)
        moment = "while saving" if draft.exists() else "at other times"
        if job.poll() is None and dict(ranks_under(job.pid)).get(victim):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(processes[victim].name), signal.SIGKILL)
        status, log = job.wait(HANG_SECONDS), (folder / "log").read_text()
        if not status and "restart 1 of 1" not in log:
            return None
        named = re.findall(r"hetps: rank (\d+).* was killed", log)
        audit = subprocess.run([*HETPS, "audit", folder / "run"], capture_output=True)
        final = folder / "run/weights.safetensors"
        checks = {
            "exit status": status == 0,
            "audit": audit.returncode == 0,
            "bits": weights is None or (final.exists() and final.read_bytes() == weights),
            "blame": named in ([], [str(victim)]),
            f"left {leftovers(folder, shared)}": not leftovers(folder, shared),
        }
        if faults := [name for name, passed in checks.items() if not passed]:
            print(f"killing rank {victim} {moment} failed: {faults}\n{log}", file=sys.stderr)
        events = {"named": named, "from a checkpoint": "resuming from" in log, "failed": faults}
        return ["kills", moment, *(event for event, happened in events.items() if happened)]


def main(kills=100, seed=0):
    rng, failed = random.Random(seed), 0
    columns = ("kills", "while saving", "named", "from a checkpoint", "failed")
    heading("job", *columns)
    for number, (name, (ranks, repeats, settings)) in enumerate(METHODS.items()):
        if not (wanted := len(range(number, kills, len(METHODS)))):
            break
        (weights, seconds), tally = undisturbed(ranks, settings), Counter()
        while tally["kills"] < wanted:
            aimed = (tally["kills"] + number) % 2 == 0
            tally.update(trial(ranks, settings, weights if repeats else None, seconds, rng, aimed))
        row(name, *(tally[column] for column in columns))
        failed += tally["failed"]
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
