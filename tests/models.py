"""Users' models with all that makes cutting hard."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Tangled(nn.Module):
    """A skip connection, work in place, integers, a buffer, and frozen, tied and unused weights."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 5)
        self.norm, self.relu = nn.LayerNorm(5), nn.ReLU(inplace=True)
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.table, self.unused = nn.Embedding(5, 5), nn.Linear(2, 2)
        self.again, self.head = nn.Linear(5, 5), nn.Linear(5, 3)
        self.again.weight = self.first.weight
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("scale", torch.linspace(1, 2, 5), persistent=False)

    def forward(self, x):
        self.calls += 1
        skip, best = self.first(x * self.scale), x.argmax(dim=1)
        y = self.frozen(self.norm(self.relu(self.second(skip))))
        y = self.again(y + skip + self.table(best)) * self.scale
        return self.head(y.tanh().view(x.shape[0], -1))


class Fork(nn.Linear):
    def forward(self, x):
        return super().forward(x), {"best": x.argmax(dim=1), "rows": len(x)}


class Join(nn.Embedding):
    def forward(self, pair):
        y, extra = pair
        assert extra["rows"] == len(y)
        return y + super().forward(extra["best"]) if y.sum() > -1e9 else None


class Recomputed(nn.Linear):
    def forward(self, x):
        return checkpoint(
            lambda x: super(Recomputed, self).forward(x).sin(), x, use_reentrant=False
        )


def chain():
    """A Sequential that passes a tuple, branches on its data, and uses one child twice."""
    twice = nn.Linear(5, 5)
    layers = [twice, Fork(5, 5), Join(5, 5), nn.ReLU(inplace=True), Recomputed(5, 5), twice]
    return nn.Sequential(*layers, nn.BatchNorm1d(5), nn.Linear(5, 3))


class Branching(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)

    def forward(self, x):
        if x.sum() > 0:
            x = -x
        return super().forward(x)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1)
    backward = staticmethod(lambda context, error: -error)


class Adversarial(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(5, 5), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(Reverse.apply(self.body(x)))


def not_a_module():
    return []


def too_narrow():
    return nn.Sequential(nn.Linear(4, 3), nn.ReLU())


def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 11, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
    quiet = {
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    return GPT2LMHeadModel(GPT2Config(**sizes, **quiet, use_cache=False))


def sentences():
    """Of many lengths."""
    return [torch.arange(n, 2 * n % 7 + n + 3) % 11 for n in range(43)]


def pad(sentences):
    padded = nn.utils.rnn.pad_sequence(sentences, batch_first=True)
    return padded[:, :-1], padded[:, 1:]


def next_token_loss(output, following):
    return nn.functional.cross_entropy(output.logits.flatten(0, 1), following.flatten())


def tiny_resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 2, "hidden_sizes": [2, 3, 4, 5], "depths": [2, 2, 2, 2]}
    return ResNetForImageClassification(ResNetConfig(**sizes, layer_type="basic", num_labels=3))


def equivalent():
    """Of the tiny task's built-in model."""
    return nn.Sequential(
        nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Linear(7, 6), nn.ReLU(), nn.Linear(6, 3)
    )


class OwnLinear(nn.Linear):
    """hetps runs a plain Linear on its built-in layers, but must leave this one to PyTorch."""

    def forward(self, x):
        return x @ self.weight.T + self.bias


def own_layers():
    first, second, third = OwnLinear(5, 7), OwnLinear(7, 6), OwnLinear(6, 3)
    return nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(), third)


class Traced(nn.ModuleDict):
    """The same model again, but no Sequential."""

    def __init__(self):
        super().__init__(dict(own_layers().named_children()))

    def forward(self, x):
        for layer in self.values():
            x = layer(x)
        return x


def noisy():
    blocks = ((nn.Linear(9, 9), nn.BatchNorm1d(9), nn.GELU(), nn.Dropout()) for _ in range(3))
    return nn.Sequential(nn.Linear(5, 9), *sum(blocks, ()), nn.Linear(9, 3))


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 6, 3, padding=1, bias=False)),
        *(nn.BatchNorm2d(6), nn.MaxPool2d(2), nn.Flatten(), nn.ReLU()),
        *(nn.Linear(54, 8), nn.ReLU(inplace=True), nn.Linear(8, 3)),
    )
