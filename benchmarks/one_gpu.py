"""Runs all ranks of a collective on one GPU, as groups of blocks in one cooperative launch.

Kernels of different processes take turns on a GPU, but the blocks of such a launch run at once. So
the kernel's FIFOs and flags work as they do between GPUs, only without the links.
"""

import numpy as np

from hetps._comm.algorithms import kernels, registry
from hetps._comm.backends.gpu import executor
from hetps._comm.backends.gpu.primitives import fuse, one_hop
from hetps._comm.transport import ipc
from hetps._core.devices import address, overlap

ENTRY = r"""
struct Rank { const Program *program; const void *x; void *out; };

#define ALL_RANKS(name, op, T, Wire)                                                           \
    extern "C" __global__ void __launch_bounds__(THREADS, 1)                                   \
        name(const Rank *ranks, int channels, Count patience) {                                \
        __shared__ Channel channel;                                                            \
        Rank it = ranks[blockIdx.x / channels];                                                \
        execute<T, Wire>(channel, blockIdx.x % channels, it.program, (const T *)it.x,          \
                         (T *)it.out, patience, [](Wire a, Wire b) { return op(a, b); });      \
    }
"""


def source(variants):
    return "\n".join([executor.source(), ENTRY, *(f"ALL_RANKS({v.arguments})" for v in variants)])


def module(device, code):
    return device.cupy.RawModule(code=code, options=kernels.OPTIONS, enable_cooperative_groups=True)


class AllRanks:
    """The executors of all ranks. The GPU needs a multiprocessor for each channel of each."""

    def __init__(self, device, module, fifos):
        self.device, self._module = device, module
        memories = [ipc.allocate(device, fifos.nbytes)[0] for _ in range(fifos.ranks)]
        for memory in memories:
            fifos.clear(memory)
        self.executors = [executor.Executor(device, n, fifos, memories) for n in range(fifos.ranks)]

    def bind(self, algorithm, tasks, xs, outs, timeout=20.0):
        """A function that queues the collective. The lists have an item for each rank."""
        kind, teams = tasks[0].collective, [task.team for task in tasks]
        if algorithm == registry.DIRECT:
            chunks, lowered = len(tasks[0].lengths), [one_hop(kind, team) for team in teams]
        else:
            plans = [registry.plan_for(kind, algorithm, team) for team in teams]
            chunks, lowered = plans[0].chunks, fuse(plans, kind, teams[0])
        programs = [
            each.pack(primitives, task, task.cut_into(chunks), overlap(x, out))
            for each, primitives, task, x, out in zip(
                self.executors, lowered, tasks, xs, outs, strict=True
            )
        ]
        rows = zip((program.words for program in programs), xs, outs, strict=True)
        table = self.device.put(np.array([[*map(address, row)] for row in rows], np.uint64))
        _, channels, variant = programs[0]
        kernel, grid = self._module.get_function(variant.name), (len(tasks) * channels,)
        arguments = (table, np.int32(channels), executor.patience(timeout))

        def launch(needed=programs):
            kernel(grid, (executor.THREADS,), arguments)

        return launch
