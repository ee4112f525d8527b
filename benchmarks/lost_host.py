"""Takes one of three test hosts away for good, and checks that the run ends well by itself.

tools/testhosts -H3 -t 1800 -s -- python benchmarks/lost_host.py [KILLS] [SEED]     (needs root)

A host is lost as in a power cut: its link goes down first, so that its peers are told nothing. The
moment is seeded, and falls anywhere from the start of the ranks to the last minibatch. The audit's
replay then recomputes the final weights, and each sample that it reads is counted.
"""

import io
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest import mock

from tables import heading, row

from hetps._cli import main
from hetps._data.dataset import DataSplit

EPOCHS, HOSTS, MODES = 6, ("host1", "host2", "host3"), ("wsp", "bsp", "asp", "diloco")
JOB = """
model.sizes = [64, 128, 10]
data.name = "digits"
train = {{ epochs = {epochs}, timeout = 4, emulation = "modelled" }}
sync = {{ mode = "{mode}", {more} }}
checkpoint.every_steps = 8
"""
WORKER = '[[worker]]\ndevices = ["cpu"]\nhosts = ["{}"]\nslowdown = 600.0\n'
MORE = {"bsp": "servers = 0", "diloco": 'wave = 4, hosts = ["host2"]'}
SECONDS = 5  # About those of an undisturbed run.
PREFIX = os.environ["TESTHOSTS_PREFIX"]


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def processes_on(host):
    return [*map(int, ip("netns", "pids", f"{PREFIX}-{host}").split())]


def set_power(host, is_on):
    ip("-n", f"{PREFIX}-{host}", "link", "set", "eth0", "up" if is_on else "down")
    for process in () if is_on else processes_on(host):
        with suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)


def uses(run):
    """How often each sample went into the final weights, or None if the audit fails."""
    used, batch = Counter(), DataSplit.batch

    def counting(split, rows, minibatch=0):
        used.update(dict.fromkeys(range(len(split)), 0))
        used.update(rows.tolist() if minibatch else ())
        return batch(split, rows, minibatch)

    with mock.patch.object(DataSplit, "batch", counting), redirect_stdout(io.StringIO()):
        return None if main(["audit", str(run), "--replay"]) else {*used.values()}


def trial(mode, host, moment, folder):
    text = JOB.format(epochs=EPOCHS, mode=mode, more=MORE.get(mode, 'hosts = ["host2"]'))
    (folder / "job.toml").write_text(text + "".join(map(WORKER.format, HOSTS)))
    launcher = os.environ["TESTHOSTS_LAUNCHER"] + " {hosts}"
    words = ["train", "job.toml", "--out=run", "--restarts=2", f"--launcher={launcher}"]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(
            [sys.executable, "-m", "hetps", *words], cwd=folder, stdout=log, stderr=log
        ) as job,
    ):
        while len(processes_on(host)) < 2 and job.poll() is None:
            time.sleep(0.02)
        time.sleep(moment)
        set_power(host, False)
        lost = time.monotonic()
        with suppress(subprocess.TimeoutExpired):
            job.wait(120)
        job.kill()
    seconds, log = time.monotonic() - lost, (folder / "log").read_text()
    left = any(map(processes_on, HOSTS))
    set_power(host, True)
    is_right = job.returncode == 0 and not left and uses(folder / "run") == {EPOCHS}
    row(mode, host, f"{moment:.1f}", "planned again" in log, f"{seconds:.0f}", is_right)
    print(log * (not is_right), end="", file=sys.stderr)
    return is_right


kills, seed = map(int, [*sys.argv[1:], *["20", "0"][len(sys.argv) - 1 :]])
draw, right = random.Random(seed), 0
heading("mode", "host lost", "after, s", "planned again", "seconds to the end", "right")
for number in range(kills):
    with tempfile.TemporaryDirectory() as scratch:
        right += trial(
            MODES[number % 4], draw.choice(HOSTS), draw.uniform(0, SECONDS), Path(scratch)
        )
print(f"\n{right} of {kills} runs are right")
sys.exit(right < kills)
