"""Learns which side of a saddle a point lies on, with DistributedDataParallel."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")

torch.manual_seed(0)
points = torch.randn(8192, 20)
dataset = TensorDataset(points, (points[:, 0] * points[:, 1] > 0).long())

model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
parallel = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
loader = DataLoader(dataset, batch_size=64, sampler=DistributedSampler(dataset))

for epoch in range(5):
    loader.sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(parallel(x), y).backward()
        optimizer.step()

if dist.get_rank() == 0:
    x, y = dataset.tensors
    print(f"accuracy {(model(x).argmax(1) == y).float().mean():.3f}")
dist.destroy_process_group()
