"""The optimizer, scheduler and data that the Hugging Face examples name."""

import argparse
import inspect
import random
from pydoc_data.topics import topics

import torch


def optimizer(named_parameters):
    """AdamW, with no decay for biases and norms."""
    matrices = [each for _, each in named_parameters if each.ndim > 1]
    vectors = [each for _, each in named_parameters if each.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=1e-4, fused=True)


def scheduler(optimizer):
    return torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=4)


def code_or_prose():
    """Lines of Python's library and of its reference manual, each labelled with its source."""
    sources = {"code": inspect.getsource(argparse), "prose": "\n".join(topics.values())}
    rows = [
        {"text": line.strip(), "label": label}
        for label, text in sources.items()
        for line in [line for line in text.splitlines() if len(line.split()) > 3][:1000]
    ]
    random.Random(0).shuffle(rows)
    return rows[200:], rows[:200]
