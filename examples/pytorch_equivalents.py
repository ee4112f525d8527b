"""PyTorch equivalents of the built-in vgg and resnet, into which a run's weights can be loaded.

For 224 x 224 images and the default width, torchvision's own models serve as well.
"""

from collections import OrderedDict

import torch
from torch import nn

VGG = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
RESNET = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


def vgg(shape, classes, depth=19, width=64, batch_norm=False, dropout=0.5):
    (channels, height, breadth), features = shape, []
    for group, convolutions in enumerate(VGG[depth]):
        for _ in range(convolutions):
            features.append(nn.Conv2d(channels, channels := width * 2 ** min(group, 3), 3, 1, 1))
            features += [nn.BatchNorm2d(channels), nn.ReLU()] if batch_norm else [nn.ReLU()]
        shrink = 2 if min(height, breadth) > 1 else 1
        features.append(nn.MaxPool2d(shrink))
        height, breadth = height // shrink, breadth // shrink
    hidden = 64 * width
    classifier = nn.Sequential(
        *(nn.Linear(channels * height * breadth, hidden), nn.ReLU(), nn.Dropout(dropout)),
        *(nn.Linear(hidden, hidden), nn.ReLU(), nn.Dropout(dropout)),
        nn.Linear(hidden, classes),
    )
    parts = OrderedDict(features=nn.Sequential(*features), flat=nn.Flatten(), classifier=classifier)
    return nn.Sequential(parts)


def convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, inputs, width, stride, bottleneck):
        super().__init__()
        plan = [(inputs, width, 3, stride), (width, width, 3)]
        if bottleneck:
            plan = [(inputs, width, 1), (width, width, 3, stride), (width, 4 * width, 1)]
        for number, step in enumerate(plan, 1):
            self.add_module(f"conv{number}", convolution(*step))
            self.add_module(f"bn{number}", nn.BatchNorm2d(step[1]))
        self.depth, self.outputs, self.downsample = len(plan), plan[-1][1], nn.Identity()
        if stride > 1 or inputs != self.outputs:
            shortcut = convolution(inputs, self.outputs, 1, stride)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(self.outputs))

    def forward(self, x):
        y = x
        for number in range(1, self.depth + 1):
            y = y.relu() if number > 1 else y
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
        return torch.relu(y + self.downsample(x))


def resnet(shape, classes, depth=18, width=None):
    groups, large = RESNET.get(depth, (depth // 6,) * 3), min(shape[1:]) > 64
    channels = width = width or (64 if depth in RESNET else 16)
    parts = OrderedDict(
        conv1=convolution(shape[0], width, *((7, 2) if large else (3, 1))),
        bn1=nn.BatchNorm2d(width),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1) if large else nn.Identity(),
    )
    for group, count in enumerate(groups):
        blocks = parts[f"layer{group + 1}"] = nn.Sequential()
        for number in range(count):
            stride = 2 if group and not number else 1
            blocks.append(Block(channels, width * 2**group, stride, depth in (50, 101, 152)))
            channels = blocks[-1].outputs
    parts.update(
        avgpool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), fc=nn.Linear(channels, classes)
    )
    return nn.Sequential(parts)
