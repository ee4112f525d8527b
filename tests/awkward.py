"""Layers and losses that are ordinary in PyTorch, and hard to cut. Each layer keeps its width."""

import random

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

WIDTH, CLASSES, TOKENS = 6, 3, 5


def frozen_norm():
    norm = nn.BatchNorm1d(WIDTH).eval()
    norm.running_mean.normal_()
    return norm


class Rotary(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        angles = torch.arange(1, 4, dtype=dtype)
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def forward(self, x):
        pairs = torch.view_as_complex(x.reshape(-1, 3, 2).contiguous())
        return torch.view_as_real(pairs * self.turns.conj()).flatten(1)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(4, dtype=torch.complex128))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * self.gain)


class Spare(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.used(x)


class Expert(nn.Module):
    """Only a few samples go to it, so in many rounds it has no gradient."""

    def __init__(self):
        super().__init__()
        self.rare = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        chosen = (x[:, 0] * 1e3).detach().sin() > 0.95
        return x.index_put((chosen,), self.rare(x[chosen])) if chosen.any() else x


class Bag(nn.Module):
    def __init__(self, sparse=True):
        super().__init__()
        self.bag = nn.EmbeddingBag(WIDTH, WIDTH, sparse=sparse)

    def forward(self, x):
        return x + self.bag(x.topk(2).indices)


class Checkpointed(nn.Module):
    def __init__(self, reentrant, inner=None):
        super().__init__()
        self.reentrant, self.inner = reentrant, inner or nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


class Annealed(nn.Module):
    """Its buffer changes with each step, and its backward pass reads it."""

    def __init__(self, how):
        super().__init__()
        self.how = how
        self.register_buffer("heat", torch.full((WIDTH,), 2.0))

    def forward(self, x):
        if self.how == "after use":
            y, self.heat = x * self.heat[None], self.heat * (0.9 if self.training else 1)
            return y
        if self.training and self.how == "in place":
            self.heat.mul_(0.9)
        elif self.training and self.how == "anew":
            self.heat = self.heat * 0.9
        elif self.training:
            self.heat.data = self.heat * 0.9
        return x * self.heat


class Detached(nn.Module):
    def forward(self, x):
        return x.detach()


class Pair(nn.Module):
    def forward(self, x):
        return x.sin(), x.cos()


class First(nn.Linear):
    def forward(self, pair):
        return super().forward(pair[0])


class Squeezing(nn.Module):
    def forward(self, x):
        return x[:, None].squeeze().softmax(dim=1)


def pruned():
    return prune.random_unstructured(nn.Linear(WIDTH, WIDTH), "weight", 0.5)


def linear():
    return nn.Linear(WIDTH, WIDTH)


LAYERS = {
    "linear": lambda: [linear(), nn.ReLU()],
    "norm in eval mode": lambda: [frozen_norm()],
    "dropout in eval mode": lambda: [nn.Dropout().eval()],
    "complex buffer": lambda: [Rotary()],
    "complex128 buffer": lambda: [Rotary(torch.float64)],
    "complex parameter": lambda: [Spectral()],
    "spare layer": lambda: [Spare()],
    "rare expert": lambda: [Expert()],
    "checkpoint": lambda: [Checkpointed(False)],
    "reentrant checkpoint": lambda: [linear(), Checkpointed(True)],
    "buffer changed in place": lambda: [Annealed("in place")],
    "buffer replaced": lambda: [Annealed("anew")],
    "buffer replaced after its use": lambda: [Annealed("after use")],
    "buffer's data replaced": lambda: [Annealed("data")],
    "spectral norm": lambda: [parametrizations.spectral_norm(linear())],
    "weight norm": lambda: [parametrizations.weight_norm(linear())],
    "pruned": lambda: [pruned()],
    "frozen": lambda: [linear().requires_grad_(False)],
    "detached": lambda: [Detached()],
    "unused value": lambda: [Pair(), First(WIDTH, WIDTH)],
    "in place": lambda: [nn.LayerNorm(WIDTH), nn.SiLU(inplace=True)],
    "squeeze": lambda: [Squeezing()],
}


def tokens(output):
    return output.view(-1, CLASSES, TOKENS)


def masked(output, y):
    kept = y >= 0
    return functional.cross_entropy(tokens(output), y.clamp(min=0), reduction="none"), kept


def masked_pair(output, y):
    losses, kept = masked(output, y)
    return (losses * kept).sum(), kept.sum()


def masked_mean(output, y):
    losses, kept = masked(output, y)
    return (losses * kept).sum() / kept.sum()


def on_tokens(loss):
    return lambda output, y: loss(tokens(output), y)


CLASS_WEIGHTS = torch.tensor([0.2, 1, 3], dtype=torch.float64)
LOSSES = {
    "module": on_tokens(nn.CrossEntropyLoss()),
    "class weights": on_tokens(nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1)),
    "sum": on_tokens(nn.CrossEntropyLoss(reduction="sum")),
    "function": lambda out, y: functional.nll_loss(tokens(out).log_softmax(1), y),
    "selection": lambda out, y: functional.mse_loss(out[:, :TOKENS][y >= 0], y[y >= 0].double()),
    "batchmean": lambda out, y: functional.kl_div(
        out[:, :TOKENS].log_softmax(1), y.double().softmax(1), reduction="batchmean"
    ),
    "pair": masked_pair,
    "own mean": lambda out, y: (out[:, :TOKENS] - y.clamp(min=0)).abs().mean(),
}


class Codebook(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.codes = how, nn.Parameter(torch.randn(WIDTH), how != "frozen")

    def forward(self, x):
        if self.how == "clamped":
            self.codes.data.clamp_(-1e9, 1e9)
        elif self.how == "assigned":
            self.codes.data = 0.9 * self.codes.data + 0.1 * x.detach().mean(0)
        else:
            self.codes.data.lerp_(x.detach().mean(0), 0.1)
        return x + self.codes


class Renormed(nn.Embedding):
    def forward(self, x):
        return x + super().forward(x.argmax(dim=1))


class Counting(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.calls = weight, 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.weight * self.calls)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(dim=0)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(1))

    def forward(self, x):
        self.cache = torch.arange(x.shape[1], dtype=x.dtype)
        return x + self.cache


class Flipping(nn.Linear):
    def forward(self, x):
        return super().forward(x) * random.choice([-1, 1])


class Whole(nn.Module):
    """Makes hetps trace its layers."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return self.layers(x)
