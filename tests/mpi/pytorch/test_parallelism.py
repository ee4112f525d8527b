"""PyTorch's own kinds of parallelism give the same losses on hetps as on Gloo."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from mpi4py import MPI
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
WIDTH = 7  # Which no number of ranks here divides.


def build(device, seed=0):
    torch.manual_seed(seed)
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(SIZE)]
    return nn.Sequential(*layers).to(device, torch.float64)


def losses(model, device, backward=None, seed=RANK, steps=10):
    def plain(x, y):
        (loss := mse_loss(model(x), y)).backward()
        return loss.item()

    optimizer, found = torch.optim.SGD(model.parameters(), 0.5, 0.9), []
    random = torch.Generator().manual_seed(seed)
    for x, y in torch.randn(steps, 2, 12, WIDTH, generator=random, dtype=torch.float64).to(device):
        optimizer.zero_grad()
        found.append((backward or plain)(x, y))
        optimizer.step()
    return found


def ddp(group, device):
    model = build(device, seed=RANK).append(nn.BatchNorm1d(WIDTH).to(device, torch.float64))
    model[0].spare = nn.Parameter(torch.ones(3, dtype=torch.float64, device=device))
    options = {"find_unused_parameters": True, "bucket_cap_mb": 1e-4}
    return losses(DistributedDataParallel(model, process_group=group, **options), device)


def ddp_with_uneven_inputs(group, device):
    model = DistributedDataParallel(build(device), process_group=group)
    with model.join(divide_by_initial_world_size=False):
        return losses(model, device, steps=10 - RANK)


def sharded(group, device, seed=0):
    model, mesh = build(device, seed), DeviceMesh.from_group(group, device.type)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp2(group, device):
    return losses(sharded(group, device), device)


def one_f_one_b(group, device):
    part = build(device)[RANK]
    schedule = Schedule1F1B(PipelineStage(part, RANK, SIZE, device, group=group), 4, mse_loss)

    def backward(x, y):
        schedule.step(*[x] * (RANK == 0), target=y, losses=(each := []))
        return [loss.item() for loss in each]

    return losses(part, device, backward, seed=0), [*part.cpu().parameters()]


@pytest.mark.parametrize("train", [ddp, ddp_with_uneven_inputs, fsdp2, one_f_one_b])
def test_ten_steps_give_gloos_losses(gloo, device, train):
    expected = train(gloo, torch.device("cpu"))
    assert_close(train(dist.group.WORLD, device), expected, rtol=0, atol=1e-12)


def test_ddp_names_a_rank_whose_model_differs(gloo):
    with pytest.raises(RuntimeError, match=r"(?i)rank \d has \d params"):
        DistributedDataParallel(nn.Linear(2, 2, bias=RANK == 0))


def test_a_mesh_redistributes_tensors(gloo, device):
    mesh = init_device_mesh(device.type, (1, SIZE), mesh_dim_names=("data", "tensor"))
    whole = torch.arange(35.0, device=device).reshape(5, 7)
    rows = distribute_tensor(whole, mesh, [Replicate(), Shard(0)])
    columns = rows.redistribute(mesh, [Shard(0), Shard(1)])
    assert_close(columns.to_local(), whole.chunk(SIZE, 1)[RANK])
    assert_close((columns @ columns.T).full_tensor(), whole @ whole.T)


@pytest.mark.parametrize("in_background", [False, True])
def test_a_distributed_checkpoint_loads_on_gloo(gloo, device, shared_folder, in_background):
    state = sharded(dist.group.WORLD, device).state_dict()
    if in_background:
        checkpoint.async_save(state, checkpoint_id=shared_folder).result()
    else:
        checkpoint.save(state, checkpoint_id=shared_folder)
    for group, where in ((gloo, torch.device("cpu")), (dist.group.WORLD, device)):
        loaded = sharded(group, where, seed=1).state_dict()
        checkpoint.load(loaded, checkpoint_id=shared_folder, process_group=group)
        whole = {name: value.full_tensor().cpu() for name, value in loaded.items()}
        assert_close(whole, dict(build("cpu").state_dict()), rtol=0, atol=0)
