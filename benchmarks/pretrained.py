"""Fine-tunes a job on real ranks, and then in one plain PyTorch process, and compares the losses.

python benchmarks/pretrained.py examples/finetune-resnet.toml

Dropout is off on both sides, since they draw their masks differently. Batch norm sees the same
micro-batches.
"""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from hetps._data.dataset import load_dataset
from hetps._data.sampler import Sampler
from hetps._formats import references
from hetps._train import job_file

STEPS = 10
SETTINGS = [f"train.steps={STEPS}", "optimizer.lr_schedule=constant", *sys.argv[2:]]
job = job_file.load(Path(sys.argv[1]), SETTINGS)
WITHOUT_DROPOUT = f"""
import torch
from hetps._formats import references
def build():
    model = references.load({job.model.torch!r}, "model.torch")()
    for part in model.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0
    return model
"""

with tempfile.TemporaryDirectory() as name:
    (folder := Path(name)).joinpath("quiet.py").write_text(WITHOUT_DROPOUT)
    flags = [f"--set={each}" for each in (*SETTINGS, f"model.torch={folder}/quiet.py:build")]
    command = [sys.executable, "-m", "hetps", "train", sys.argv[1], "--out", folder / "run"]
    subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)
    rows = csv.DictReader((folder / "run/metrics.csv").read_text().splitlines())
    ours = [float(row["loss"]) for row in rows]
    saved = safetensors.torch.load_file(folder / "run/weights.safetensors")
    build = references.load(f"{folder}/quiet.py:build", "model.torch")


def classify(output, labels):
    return torch.nn.functional.cross_entropy(output.logits, labels)


references.load(job.model.torch, "model.torch")
torch.manual_seed(job.train.seed)
model, data = build().to(getattr(torch, job.model.dtype)).train(), load_dataset(job).train
loss = references.load(job.model.loss, "model.loss") if job.model.loss else classify
optimizer = torch.optim.AdamW(model.parameters(), job.optimizer.lr)
sizes = [worker.batch_size for worker in job.workers]
sampler, theirs = Sampler(len(data), sizes, job.data.shuffle, job.train.seed), [0.0] * STEPS
for step in range(1, STEPS + 1):
    optimizer.zero_grad()
    for worker in range(len(sizes)):
        for piece in np.array_split(sampler.rows(worker, step), job.pipeline.microbatches):
            (x,), y = data.batch(piece, step)
            part = loss(model(torch.tensor(x)), torch.tensor(y)) * len(piece) / sum(sizes)
            part.backward()
            theirs[step - 1] += part.item()
    if job.optimizer.clip_norm:
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.optimizer.clip_norm)
    optimizer.step()

print("hetps  ", *(f"{value:.5f}" for value in ours))
print("PyTorch", *(f"{value:.5f}" for value in theirs))
print(f"the losses differ by at most {np.abs(np.divide(ours, theirs) - 1).max():.1e} (measured)")
print("load_state_dict:", model.load_state_dict(saved))
