"""Learns which side of a saddle a point lies on."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
points = torch.randn(8192, 20)
dataset = TensorDataset(points, (points[:, 0] * points[:, 1] > 0).long())

model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
loader = DataLoader(dataset, batch_size=64, shuffle=True)

for _ in range(5):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

x, y = dataset.tensors
print(f"accuracy {(model(x).argmax(1) == y).float().mean():.3f}")
