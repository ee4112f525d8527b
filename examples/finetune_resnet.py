"""The model and data of finetune-resnet.toml: a pretrained ResNet-18 learns Fashion-MNIST."""

import gzip
from pathlib import Path

import numpy as np
from transformers import AutoModelForImageClassification

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def build():
    return AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-18", num_labels=10, ignore_mismatched_sizes=True
    )


def read(split, count):
    def values(name, header):
        return np.frombuffer(gzip.decompress((FOLDER / name).read_bytes()), np.uint8)[header:]

    images = values(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)[:count]
    doubled = images.repeat(3, axis=1).repeat(2, axis=2).repeat(2, axis=3)
    return list(zip(doubled, values(f"{split}-labels-idx1-ubyte.gz", 8), strict=False))


def data():
    return read("train", 6400), read("t10k", 1000)
