"""The model, data and loss of finetune-gpt2.toml: DistilGPT-2 learns Python's reference manual."""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME, LENGTH = "distilbert/distilgpt2", 64


def build():
    return AutoModelForCausalLM.from_pretrained(NAME, use_cache=False)


def data():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    text = "".join(topics.values())[:200_000]
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    samples = [(row[:-1], row[1:]) for row in tokens.unfold(0, LENGTH + 1, LENGTH)]
    return [sample for n, sample in enumerate(samples) if n % 50], samples[::50]


def loss(output, following):
    return torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), following.flatten())
