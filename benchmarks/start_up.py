"""What the start-up check adds to the time before a job's first step.

python benchmarks/start_up.py examples/finetune-gpt2.toml [ROUNDS]
"""

import statistics
import subprocess
import sys
import tempfile
import time


def seconds_to_start(job, check):
    """Until rank 0 prints the job's overview, which it does as training begins."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "hetps", "train", job, f"--out={out}"]
        settings = [f"--set=model.check={check}", "--set=train.steps=1"]
        start = time.perf_counter()
        with subprocess.Popen([*command, *settings], stdout=subprocess.PIPE) as process:
            if b"ranks:" not in process.stdout.readline():
                sys.exit("the job did not start")
            seconds = time.perf_counter() - start
            process.communicate()
    return seconds


rounds = int(sys.argv[2]) if sys.argv[2:] else 2
times = [[seconds_to_start(sys.argv[1], check) for check in (False, True)] for _ in range(rounds)]
without, with_check = map(statistics.median, zip(*times, strict=True))
print(f"seconds without and with the check, by round: {[[round(t, 1) for t in r] for r in times]}")
print(f"{without:.1f} s and {with_check:.1f} s: it adds {with_check / without - 1:.0%} (measured)")
