"""An ordinary PyTorch loop, made data-parallel by the three marked lines.

Run it with: mpirun -n 2 python examples/data_parallel.py
"""

import torch

import hetps

comm = hetps.init()
torch.set_num_threads(1)

torch.manual_seed(0)
x = torch.randn(4096, 20)
y = (x[:, 0] * x[:, 1] > 0).long()

model = torch.nn.Sequential(torch.nn.Linear(20, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
for parameter in model.parameters():
    comm.broadcast(parameter, out=parameter)  # 1. Start from rank 0's weights.
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for _ in range(300):
    batch = torch.randint(len(x), (240,))[comm.rank :: comm.size]  # 2. Take this rank's share.
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    comm.all_reduce_many(gradients, op="mean", out=gradients)  # 3. Average the gradients.
    optimizer.step()

if comm.rank == 0:
    print(f"{comm.size} ranks: loss {torch.nn.functional.cross_entropy(model(x), y):.3f}")
