"""The backends that queue a whole collective on a CUDA stream.

- `context`, `nvlink`: the state that a process group needs for GPU buffers.
- `stream`: keeps a group's collectives in order on the GPU, and waits for them.
- `nccl`: NVIDIA's own collectives.
- `backend`, `set_up`: hetps's plans, run by one kernel launch on each GPU of a host.
- `primitives`, `executor`: a plan in the form that the kernel takes, and the kernel.

The words are NCCL's. A *channel* is one block of threads, which works with the same block on the
other GPUs. A *primitive* is one pass over a slice, such as "receive, reduce, and send on". Messages
go through a FIFO of *slots* in the receiver's memory.
"""
