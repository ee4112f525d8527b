"""Training without a job file. Run it with: mpirun -n 5 python examples/train_from_python.py"""

import torch

import hetps

x = torch.randn(4000, 8, generator=torch.Generator().manual_seed(0))
data = torch.utils.data.TensorDataset(x, x[:, :1].abs() - x[:, 1:2])
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))

weights, summary = hetps.train(
    model,
    data,
    workers=[{"devices": ["cpu", "cpu"], "count": 2}],
    settings={"model.loss": torch.nn.functional.mse_loss, "sync.D": 1, "train.epochs": 6},
)

model.load_state_dict(weights)
if hetps.init().rank == 0:
    loss = torch.nn.functional.mse_loss(model(x), data.tensors[1])
    print(f"{summary['samples']:,} samples; loss {loss:.3f}")
