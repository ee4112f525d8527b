"""The two small models on which convergence is studied. Both take Fashion-MNIST's images."""

from torch import Tensor, nn, randn

_WIDTH, _PATCH, _PATCHES = 32, 7, 16


def convnet() -> nn.Module:
    """Three convolutions, each with batch norm."""
    blocks = (
        nn.Sequential(nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
        for a, b in ((1, 8), (8, 16), (16, 32))
    )
    return nn.Sequential(*blocks, nn.Sequential(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)))


class _Patches(nn.Module):
    """Embeds an image's patches, with their positions."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Conv2d(1, _WIDTH, _PATCH, _PATCH)
        self.positions = nn.Parameter(randn(_PATCHES, _WIDTH) / 10)

    def forward(self, images: Tensor) -> Tensor:
        tokens: Tensor = self.project(images).flatten(2).transpose(1, 2)
        return tokens + self.positions


def transformer() -> nn.Module:
    """A vision transformer with two encoder layers."""
    layers = (
        nn.TransformerEncoderLayer(_WIDTH, 2, _WIDTH, 0, batch_first=True, norm_first=True)
        for _ in range(2)
    )
    head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Flatten(), nn.Linear(_PATCHES * _WIDTH, 10))
    return nn.Sequential(_Patches(), *layers, head)
