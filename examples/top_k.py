"""A codec that pushes only the largest tenth of each parameter's update.

Use it with: hetps train JOB --set sync.compress=examples/top_k.py:TopK
"""

import math

import numpy as np


class TopK:
    """hetps makes one for each parameter, and adds what it leaves out to the next push."""

    def __init__(self, name, shape):
        self.size = math.prod(shape)
        self.kept = self.size if name.endswith("bias") else math.ceil(self.size / 10)

    def encode(self, values):
        flat = values.ravel()
        places = np.argpartition(-np.abs(flat), self.kept - 1)[: self.kept]
        return places.astype(np.int32), flat[places]

    def decode(self, places, values):
        flat = np.zeros_like(values, shape=self.size)
        flat[places] = values
        return flat
