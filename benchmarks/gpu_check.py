"""Checks the GPU path on this machine: the kernel, training, the tests, and NCCL beside ours.

make gpu-check [OUT=FOLDER]

It needs no network, and gives up after 8 minutes. The folder gets results.json, output.log and
all_reduce.json. The exit status is 1 if a step failed or there was no time left for it.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hetps._comm.backends.gpu.executor import SLOT_BYTES
from hetps._core.devices import gpu
from hetps._core.devices.cuda import count_gpus
from hetps._core.errors import HetpsError
from hetps._launch.launcher import python_on_ranks

ROOT = Path(__file__).resolve().parent.parent
SECONDS, SECONDS_PER_STEP = 480, 200
# Of the machine's own plugins, none is loaded.
PYTEST = "-m pytest -q -rsfE --color=no -p no:cacheprovider -p pytest_mpi -p hypothesispytest"
# NCCL lets ranks share a GPU if it takes them for different hosts. They then talk over sockets.
AS_HOSTS = 'NCCL_HOSTID=rank$PMI_RANK$PMIX_RANK NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket exec "$@"'


def judge(status, output):
    """A step's verdict, pytest's counts if it has any, and the lines that say what was skipped."""
    summary = "".join(re.findall(r"^\d+ \w+.* in [\d.]+s\b", output, re.M)[-1:])
    counts = {word: int(n) for n, word in re.findall(r"(\d+) (passed|skipped|failed)", summary)}
    skipped = re.findall(r"^(?:SKIPPED|# Left out:) (.*)", output, re.M)
    if status:
        verdict = "TIMED OUT" if status == 124 else "FAILED"
    elif counts and "passed" not in counts:
        verdict = "skipped"
    else:
        verdict = "partly skipped" if skipped or "skipped" in counts else "passed"
    return {"verdict": verdict, "tests": counts, "skipped": skipped}


class Check:
    """Runs steps until the time is up. The files are complete after each, in case of a kill."""

    def __init__(self, folder, gpus, seconds=SECONDS):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.deadline = folder, time.monotonic() + seconds
        self.results = {"format": 2, "gpus": gpus, "steps": {}}
        (folder / "output.log").write_text("")
        for name in ("results.json", "all_reduce.json"):
            (folder / name).unlink(missing_ok=True)

    def step(self, name, *words, ranks=None, as_hosts=False, shows=False, most=SECONDS_PER_STEP):
        """Runs Python with `words`, on that many ranks if given. `shows` prints its output too."""
        start, words = time.monotonic(), [str(word) for word in words]
        command, variables = (
            python_on_ranks(ranks, words) if ranks else ([sys.executable, *words], os.environ)
        )
        if as_hosts:
            python = command.index(sys.executable)
            command[python:python] = ["sh", "-c", AS_HOSTS, "sh"]
        result = {"verdict": "NOT RUN", "tests": {}, "skipped": ["there was no time left"]}
        if (seconds := int(min(most, self.deadline - start))) > 0:
            status, output = self._run(
                name, ["timeout", "-k", "5", str(seconds), *command], variables
            )
            result = judge(status, output)
            print(output * shows, end="")
        self.results["steps"][name] = result | {"seconds": round(time.monotonic() - start, 1)}
        (self.folder / "results.json").write_text(json.dumps(self.results, indent=2) + "\n")
        counts = ", ".join(f"{number} {word}" for word, number in result["tests"].items())
        print(f"{result['verdict']:<15}{name}{': ' * bool(counts)}{counts}")
        print(*(f"{'':<17}{line}\n" for line in result["skipped"]), sep="", end="", flush=True)

    def _run(self, name, command, variables):
        # A file, not a pipe, which a stuck rank would hold open.
        with (self.folder / "output.log").open("a+b", buffering=0) as log:
            log.write(f"\n==== {name}\n".encode())
            start = log.tell()
            status = subprocess.call(
                command, env=variables, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            log.seek(start)
            return status, log.read().decode(errors="replace")

    def failed(self):
        verdicts = {step["verdict"] for step in self.results["steps"].values()}
        return not verdicts <= {"passed", "partly skipped", "skipped"}


def train(step, name, job):
    with tempfile.TemporaryDirectory() as folder:
        step(name, "-m", "hetps", "train", job, "--out", f"{folder}/run", most=60)
        step(f"{name}: audit", "-m", "hetps", "audit", f"{folder}/run")


def pytorch_has_cuda():
    script = "import torch; assert torch.cuda.is_available()"
    return not subprocess.run([sys.executable, "-c", script], capture_output=True).returncode


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu-check", metavar="FOLDER")
    parser.add_argument("--mebibytes", type=int, default=256, help="the largest size to time")
    args = parser.parse_args()
    try:
        found = count_gpus()
        check = Check(args.out.absolute(), [gpu(index).model for index in range(found)])
    except (HetpsError, OSError) as error:
        sys.exit(f"gpu-check: {error}")
    print("GPUs:", ", ".join(check.results["gpus"]))
    os.environ.update(
        HETPS_REQUIRE_GPU="1",
        HETPS_TUNING=os.devnull,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        PYTHONUNBUFFERED="1",
    )
    if found == 1:
        os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
        check.results["note"] = "Two ranks share one GPU, so the bandwidths say nothing of links."
        print(check.results["note"])

    step, pytest, ranks = check.step, PYTEST.split(), min(max(found, 2), 8)
    few, is_shared = min(ranks, 3), found == 1
    tests = [
        *pytest,
        "--only-mpi",
        "tests/mpi/test_gpu_kernel.py",
        "tests/mpi/test_devices.py",
        "-k",
    ]
    sizes = "-b 1M -e 4M -n 2" if is_shared else f"-b 1M -e {args.mebibytes}M"
    race = f"-m hetps bench all_reduce --device cuda --impl ring,nccl -f 2 {sizes} --json".split()
    race.append(check.folder / "all_reduce.json")
    # The short steps come first, so that one that uses up its time costs the fewest results.
    step("doctor", "-m", "hetps", "doctor", ranks=ranks)
    step("all ranks in one launch", "tests/gpu/kernel_cases.py")
    step("kernel beside a copy", "benchmarks/gpu_kernel.py", args.mebibytes, shows=True)
    step("ring beside NCCL", *race, ranks=ranks, as_hosts=is_shared, shows=not is_shared, most=60)
    train(step, "HetPipe on CuPy", "examples/gpus.toml")
    if pytorch_has_cuda():
        train(step, "HetPipe on PyTorch", "examples/gpus-torch.toml")
        for part in ("calls", "parallelism", "optimizer"):
            tested = f"tests/mpi/pytorch/test_{part}.py"
            step(f"hetps.torch: {part}", *pytest, "--only-mpi", tested, ranks=2, most=90)
    else:
        step("PyTorch", "-c", "print('# Left out: no PyTorch for CUDA is installed')")
    step("all ranks in one launch, long slices", "tests/gpu/kernel_cases.py", SLOT_BYTES)
    step("collectives between processes", *tests, "not nccl", ranks=few)
    step("commands", *pytest, "tests/gpu/test_commands.py")
    step("NCCL's collectives", *tests, "nccl", ranks=few, as_hosts=is_shared)
    print(f"The results are in {check.folder}")
    return check.failed()


if __name__ == "__main__":
    sys.exit(main())
