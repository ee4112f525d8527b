"""`hetps bench` with one more implementation, PyTorch's Gloo, on one host.

mpirun -n 2 python benchmarks/gloo_peer.py all_reduce --impl hetps,gloo
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from mpi4py import MPI

from hetps._bench.workload import PEERS
from hetps._cli import main


def bind_gloo(comm, work):
    x, out, root = torch.from_numpy(work.x), torch.from_numpy(work.out), work.case.root
    is_root, ranks = work.rank == root, work.case.ranks

    def on_out(call, *arguments):
        """Gloo's reductions work only in place, so its users copy first."""
        return (lambda: call(out if work.in_place else out.copy_(x), *arguments)), ()

    match work.case.name:
        case "all_reduce":
            return on_out(dist.all_reduce)
        case "reduce":
            return on_out(dist.reduce, root)
        case "reduce_scatter":
            return dist.reduce_scatter_single, (out, x)
        case "broadcast":
            work.gets = not is_root
            return dist.broadcast, (x if is_root else out, root)
        case "scatter":
            return dist.scatter, (out, list(x.chunk(ranks)) if is_root else None, root)
        case "gather":
            return dist.gather, (x, list(out.chunk(ranks)) if is_root else None, root)
        case "all_gather":
            return dist.all_gather_single, (out, x)
    return (lambda: dist.all_to_all_single(out, x.clone() if work.in_place else x)), ()


world = MPI.COMM_WORLD
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as folder:
    store = dist.FileStore(f"{world.bcast(folder)}/store", world.size)
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)
    PEERS["gloo"] = bind_gloo
    status = main(["bench", *sys.argv[1:]])
    dist.destroy_process_group()
    del store
    world.Barrier()
sys.exit(status)
