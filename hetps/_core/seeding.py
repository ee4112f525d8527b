"""The global random generators that users' code may draw from."""

import random
import sys

import numpy as np


def seed_everything(seed: int) -> None:
    """Python's, NumPy's and, if it is loaded, PyTorch's on the CPU."""
    random.seed(seed := seed % 2**32)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
