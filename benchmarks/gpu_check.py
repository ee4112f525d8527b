"""Proves the GPU path on this machine: the tests, a training job, and the ring beside NCCL.

make gpu-check

It installs nothing, needs no network, and gives up after 8 minutes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hetps._cli.launch import python_on_ranks
from hetps._devices import gpu
from hetps._devices.cuda import count_gpus
from hetps._errors import HetpsError

ROOT = Path(__file__).resolve().parent.parent
DEADLINE = time.monotonic() + 460

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu-check.json")
parser.add_argument("--mebibytes", type=int, default=256, help="the largest size to time")
args = parser.parse_args()
try:
    found = count_gpus()
except HetpsError as error:
    sys.exit(f"gpu-check: {error}")
ranks = min(max(found, 2), 8)
results = {
    "format": 1,
    "gpus": [gpu(index).model for index in range(found)],
    "note": "Two ranks shared one GPU, so the bandwidths say nothing of links." * (found == 1),
    "steps": {},
}
os.environ["HETPS_REQUIRE_GPU"] = "1"
os.environ["HETPS_TUNING"] = os.devnull
if found == 1:
    os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"


def step(name, *words, on=None):
    start, words = time.monotonic(), [str(word) for word in words]
    command, variables = (
        python_on_ranks(on, words) if on else ([sys.executable, *words], os.environ)
    )
    seconds = max(1, int(min(150, DEADLINE - start)))
    done = subprocess.run(
        ["timeout", "-k", "2", str(seconds), *command],
        env=variables,
        cwd=ROOT,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    results["steps"][name] = {
        "passed": done.returncode == 0,
        "seconds": round(time.monotonic() - start, 1),
        "output": done.stdout.splitlines(),
    }
    print("FAILED" if done.returncode else "ok    ", name, flush=True)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(json.dumps(results, indent=2) + "\n")


with tempfile.TemporaryDirectory() as folder:
    pytest = ["-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider"]
    step("doctor", "-m", "hetps", "doctor", on=ranks)
    step("collectives", *pytest, "--only-mpi", "tests/mpi/test_devices.py", on=min(ranks, 3))
    step("training", "-m", "hetps", "train", "examples/gpus.toml", "--out", f"{folder}/run")
    step("audit", "-m", "hetps", "audit", f"{folder}/run")
    flags = f"all_reduce --device cuda --impl ring,nccl -b 1M -e {args.mebibytes}M -f 2"
    step("ring against NCCL", "-m", "hetps", "bench", *flags.split(), on=ranks)
    step("kernel against a copy", "benchmarks/gpu_kernel.py", args.mebibytes)
    step("commands", *pytest, "tests/test_gpu.py")
print(f"wrote {args.out}")
sys.exit(not all(each["passed"] for each in results["steps"].values()))
