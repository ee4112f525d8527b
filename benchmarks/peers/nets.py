"""The models that every contender trains."""

from itertools import pairwise

from torch import nn


def mlp(*sizes):
    layers = [nn.Flatten()]
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def small():
    return mlp(784, 256, 128, 10)


def wide():
    return mlp(784, 2048, 2048, 10)


def deep():
    return mlp(784, 512, 512, 512, 512, 512, 10)


def conv():
    first = nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(64 * 7 * 7, 10))
