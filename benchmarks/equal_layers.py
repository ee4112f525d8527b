"""A model for schedules.py, whose layers take equal CPU time in each of their three passes."""

import time

import torch
from torch import nn

SECONDS = 2e-3


def burn(values):
    end = time.thread_time() + SECONDS
    while time.thread_time() < end:
        pass
    return values


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(10))

    def forward(self, x):
        factors = burn(x * 1), self.weight * 1
        for factor in factors if torch.is_grad_enabled() else ():
            factor.register_hook(burn)
        return factors[0] * factors[1]


def build():
    return nn.Sequential(nn.Linear(64, 10), *(Layer() for _ in range(8)))
