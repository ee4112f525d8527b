"""Seeds the global random generators that the user's code may draw from."""

import random
import sys

import numpy as np


def seed_everything(seed: int) -> None:
    """Seeds Python's generator, NumPy's and, if PyTorch is loaded, its CPU generator."""
    random.seed(seed := seed % 2**32)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
