"""Hugging Face models: each rank's memory, the time to the first step, and tokens/s beside PyTorch.

python benchmarks/hugging_face.py [memory] [start] [replicas] [stages] [autocast] [--rounds N]

Linux only. Each rank has one thread. A round of all parts takes about ten minutes.
"""

import argparse
import contextlib
import csv
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tomlkit
from tables import heading, row

from hetps._core.units import Bytes
from hetps._launch.launcher import python_on_ranks

from processes import ranks_under

ROOT, MIB = Path(__file__).absolute().parent.parent, 2**20
BATCH, LENGTH, WARM_UP, STEPS, CUT = 8, 64, 2, 6, 6
TEXT = "".join(path.read_text() for path in sorted(ROOT.glob("docs/**/*.md")))
SMALL_LLAMA = "HuggingFaceTB/SmolLM2-135M"

LARGE_LLAMA = f"""
import sys, transformers
sizes = {{"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}}
config = transformers.LlamaConfig(vocab_size=49152, num_hidden_layers=26, **sizes)
transformers.LlamaForCausalLM(config).save_pretrained(sys.argv[1], max_shard_size="500MB")
transformers.AutoTokenizer.from_pretrained("{SMALL_LLAMA}").save_pretrained(sys.argv[1])
"""
PLAIN_LORA = f"""
import peft, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("{SMALL_LLAMA}")
model = transformers.AutoModelForCausalLM.from_pretrained("{SMALL_LLAMA}", dtype=torch.float32)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).train()
tokens = torch.tensor(tokenizer(open("train.txt").read())["input_ids"][:256]).view(4, 64)
optimizer = torch.optim.AdamW(model.parameters())
model(input_ids=tokens, labels=tokens).loss.backward()
optimizer.step()
print("stepped", flush=True)
"""
RECIPE = """
import torch
def optimizer(named):
    return torch.optim.AdamW([each for _, each in named], 1e-4, fused=True)
def callback(figures):
    print("stepped", flush=True)
"""


def command(model, workers, batch, steps, **tables):
    """Writes a job under `bsp` and `1f1b`, and gives the command that trains it."""
    job = {
        "model": {"task": "causal-lm"} | model,
        "data": {"text": "train.txt", "sequence_length": LENGTH} | tables.pop("data", {}),
        "train": {"batch_size": batch, "steps": steps} | tables.pop("train", {}),
        "sync": {"mode": "bsp"},
        "worker": [workers],
    }
    Path("job.toml").write_text(tomlkit.dumps(job | tables))
    return [sys.executable, "-m", "hetps", "train", "job.toml", f"--out=run-{time.time_ns()}"]


def output_of(words, **options):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def memory(_):
    subprocess.run([sys.executable, "-c", LARGE_LLAMA, "llama"], check=True)
    weights = sum(path.stat().st_size for path in Path("llama").glob("*.safetensors"))
    tables = {"data": {"test": "test.txt"}, "checkpoint": {"every_steps": 2}}
    # By time, the first stage would get twice the layers beside its embedding.
    worker = {"devices": ["cpu"] * 4, "cuts": [f"model.layers.{n}" for n in (4, 12, 21)]}
    words = command({"pretrained": "llama"}, worker, 4, 3, **tables)
    lines = re.findall(r"stage \d .*? ([\d.]+ \w*B) ", output_of([*words, "--dry-run"]))
    predicted, peaks = [Bytes.parse(each) / MIB for each in lines], {}
    heading(f"{weights / MIB:,.0f} MiB of weights", "predicted, MiB", "peak, MiB", "ratio")
    for name, more in {"run": [], "resumed": ["--resume", "--set=train.steps=4"]}.items():
        with subprocess.Popen([*words, *more], stdout=subprocess.DEVNULL) as job:
            while job.poll() is None:
                for rank, process in ranks_under(job.pid):
                    with contextlib.suppress(OSError, IndexError):
                        most = (process / "status").read_text().split("VmHWM:")[1].split()[0]
                        peaks[rank] = int(most) / 1024
                time.sleep(0.05)
        assert job.returncode == 0
        for rank, expected in enumerate(predicted):
            cells = (f"{expected:,.0f}", f"{peaks[rank]:,.0f}", f"{peaks[rank] / expected:.2f}")
            row(f"{name}, stage {rank}", *cells)


def seconds_to_step(words):
    start = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "stepped" in line)
        seconds = time.perf_counter() - start
        process.communicate()
    return seconds


def start(rounds):
    def ours(**keys):
        model, stages = {"pretrained": SMALL_LLAMA, "lora": {}, **keys}, {"devices": ["cpu"] * 2}
        tables = {"train": {"callback": "recipe:callback"}, "optimizer": {"name": "adamw"}}
        return seconds_to_step(command(model, stages, 4, 2, **tables))

    def plain():
        return seconds_to_step([sys.executable, "-c", PLAIN_LORA])

    contenders = {"plain script": plain, "hetps": ours, "unchecked": lambda: ours(check=False)}
    compare("seconds to the first step", rounds, contenders)


def tokens_per_second(workers, batch, **model):
    model["pretrained"], optimizer = "distilbert/distilgpt2", {"torch": "recipe:optimizer"}
    output_of(words := command(model, workers, batch, WARM_UP + STEPS, optimizer=optimizer))
    rows = [*csv.DictReader(Path(words[-1][6:], "metrics.csv").read_text().splitlines())]
    seconds = float(rows[-1]["seconds"]) - float(rows[WARM_UP - 1]["seconds"])
    return STEPS * BATCH * LENGTH / seconds


def peer(name):
    words = [ROOT / "benchmarks/peers/gpt2.py", name, BATCH, LENGTH, WARM_UP, STEPS, CUT]
    launch, environment = python_on_ranks(2, [*map(str, words)])
    return float(output_of(launch, env=environment | {"OMP_NUM_THREADS": "1"}))


def replicas(rounds):
    def ours():
        return tokens_per_second({"devices": ["cpu"], "count": 2}, BATCH // 2)

    compare("tokens/s of 2 workers", rounds, {"DDP": lambda: peer("DDP"), "hetps": ours})


def two_stages(**model):
    return tokens_per_second({"devices": ["cpu"] * 2}, BATCH, **model)


def stages(rounds):
    contenders = {"pipelining": lambda: peer("pipelining"), "hetps": two_stages}
    compare("tokens/s of 2 stages", rounds, contenders)


def autocast(rounds):
    contenders = {"float32": two_stages, "autocast": lambda: two_stages(autocast="bfloat16")}
    compare("tokens/s of 2 stages", rounds, contenders)


def compare(what, rounds, contenders):
    """The contenders take turns."""
    results = [*zip(*([run() for run in contenders.values()] for _ in range(rounds)), strict=True)]
    heading(what, "median", "range", "ratio")
    for name, own in zip(contenders, results, strict=True):
        median, first = statistics.median(own), statistics.median(results[0])
        row(name, f"{median:.1f}", f"{min(own):.1f} to {max(own):.1f}", f"{median / first:.2f}x")


PARTS = {each.__name__: each for each in (memory, start, replicas, stages, autocast)}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=PARTS)
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    for file, text in (("train.txt", TEXT), ("test.txt", TEXT[:1000]), ("recipe.py", RECIPE)):
        Path(file).write_text(text)
    for part in args.parts:
        PARTS[part](args.rounds)
