"""Runs on every rank: one contender's samples/s on each task, added to a file by rank 0.

All are timed after the same few steps of warm-up. The peers take their batches straight from
tensors in memory. hetps runs as `hetps train`, with its trace and record, and is audited.
"""

import contextlib
import csv
import io
import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import nets
import numpy as np
import torch
import torch.distributed as dist
from mpi4py import MPI
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from hetps._cli import main as hetps
from hetps.torch import DistributedOptimizer, init_process_group

WORLD, RATE, WARM_UP, CUT = MPI.COMM_WORLD, 0.01, 8, 7


def build(net):
    """With the channels last, as PyTorch's tuning guide advises for convolutions."""
    return getattr(nets, net)().to(memory_format=torch.channels_last)


def timed(step, folder, batch, steps, replicas=WORLD.size):
    with np.load(folder / "data.npz") as data:
        x, y = torch.from_numpy(data["x"]), torch.from_numpy(data["y"])
    torch.manual_seed(WORLD.rank % replicas)
    for number, rows in enumerate(torch.randint(len(y), (WARM_UP + steps, batch))):
        if number == WARM_UP:
            WORLD.Barrier()
            start = time.perf_counter()
        step(x[rows], y[rows])
    return replicas * batch * steps / WORLD.allreduce(time.perf_counter() - start, MPI.MAX)


def stepper(model, between=lambda: None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), RATE)

    def step(x, y):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        between()
        optimizer.step()

    return step


def alone(net, *task):
    """Every rank runs the plain loop, and nothing is exchanged."""
    return timed(stepper(build(net)), *task)


def join_gloo():
    if not dist.is_initialized():
        host = "127.0.0.1" if "GLOO_SOCKET_IFNAME" not in os.environ else MPI.Get_processor_name()
        host = WORLD.bcast(host)
        first = (
            dist.TCPStore(host, 0, WORLD.size, True, wait_for_workers=False)
            if not WORLD.rank
            else None
        )
        port = WORLD.bcast(first and first.port)
        store = first or dist.TCPStore(host, port, WORLD.size)
        dist.init_process_group("gloo", store=store, rank=WORLD.rank, world_size=WORLD.size)


def join_hetps():
    if not dist.is_initialized():
        init_process_group()


def ddp(join, net, *task):
    join()
    model = build(net)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
    return timed(stepper(wrapped), *task)


def distributed_optimizer(net, *task):
    model = build(net)
    optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), RATE), model)
    speed = timed(stepper(model, optimizer=optimizer), *task)
    optimizer.finish()
    return speed


def mpi_loop(net, *task):
    """As Horovod does it: the gradients are fused into one buffer, which MPI sums."""
    model = build(net)
    parameters = list(model.parameters())
    fused = torch.empty(sum(each.numel() for each in parameters))
    parts = fused.split([each.numel() for each in parameters])

    def average():
        torch.cat([each.grad.reshape(-1) for each in parameters], out=fused)
        WORLD.Allreduce(MPI.IN_PLACE, fused.numpy())
        fused.div_(WORLD.size)
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = part.view(parameter.shape)

    for parameter in parameters:
        parameter.data.copy_(WORLD.bcast(parameter.data))
    return timed(stepper(model, average), *task)


def pipelining(net, *task):
    join_gloo()
    model = build(net)
    part = model[CUT:] if WORLD.rank else model[:CUT]
    stage = PipelineStage(part, WORLD.rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=cross_entropy)
    optimizer = torch.optim.SGD(part.parameters(), RATE)

    def step(x, y):
        optimizer.zero_grad()
        if WORLD.rank:
            schedule.step(target=y, return_outputs=False)
        else:
            schedule.step(x)
        optimizer.step()

    return timed(step, *task, replicas=1)


def with_hetps(tables, net, folder, batch, steps):
    job, out = folder / "job.toml", folder / f"run-{WORLD.bcast(time.time_ns())}"
    if not WORLD.rank:
        job.write_text(
            f'model.torch = "{nets.__file__}:{net}"\ndata.train = "data.npz"\n'
            f"train = {{ batch_size = {batch}, steps = {WARM_UP + steps} }}\n"
            f"optimizer.lr = {RATE}\n{tables}"
        )
    with contextlib.redirect_stdout(io.StringIO()):
        assert hetps(["train", str(job), f"--out={out}"]) == 0
        assert hetps(["audit", str(out)]) == 0
    if WORLD.rank:
        return None
    summary = json.loads((out / "summary.json").read_text())
    warm = [*csv.DictReader((out / "metrics.csv").read_text().splitlines())][WARM_UP - 1]
    return (summary["samples"] - int(warm["samples"])) / (
        summary["seconds"] - float(warm["seconds"])
    )


def replicas(count):
    return f'worker = [{{ devices = ["cpu"], count = {count} }}]\n'


def spread_out(bound):
    """A worker and a server on each host."""
    hosts = [f"h{n}" for n in range(WORLD.size // 2)]
    workers = ", ".join(f'{{ devices = ["cpu"], hosts = ["{host}"] }}' for host in hosts)
    return (
        f"worker = [{workers}]\npipeline.Nm = 4\nsync = {{ D = {bound}, servers = {len(hosts)} }}"
    )


STAGES = f'worker = [{{ devices = ["cpu", "cpu"], cuts = [{CUT}] }}]\nsync.mode = "bsp"\n'
CONTENDERS = {
    "plain loops": alone,
    "DDP": partial(ddp, join_gloo),
    "DDP on hetps": partial(ddp, join_hetps),
    "DistributedOptimizer": distributed_optimizer,
    "mpi4py loop": mpi_loop,
    "PyTorch 1F1B": pipelining,
    "hetps bsp": partial(with_hetps, replicas(WORLD.size) + 'sync.mode = "bsp"'),
    "hetps 1f1b": partial(with_hetps, STAGES),
    "hetps hetpipe": partial(with_hetps, STAGES + "pipeline.Nm = 3"),
    "hetps wsp, D = 0": partial(with_hetps, spread_out(0)),
    "hetps wsp, D = 1": partial(with_hetps, spread_out(1)),
}

if __name__ == "__main__":
    name, folder, tasks = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    speeds = {net: CONTENDERS[name](net, folder, *task) for net, task in tasks.items()}
    if dist.is_initialized():
        dist.destroy_process_group()
    if not WORLD.rank:
        (folder / "speeds.json").write_text(json.dumps(speeds))
