"""Collective and point-to-point communication, for users' programs and for training alike.

From the top:

- `communicator`, `nonblocking`, `fusion`: the public calls.
- `dispatcher`, `call`, `operands`: check that the ranks made the same call, and flatten its arrays.
- `group`, `subgroups`, `tuning`: the process group, which picks an algorithm and a backend.
- `backends/`: what runs a collective: hetps's plans, shared memory, MPI's own calls, or NCCL.
- `algorithms/`: what each collective means, and rings and trees as plans that can be proved.
- `point_to_point/`: the public `send` and `recv`, with their tags and matching.
- `native/`: the optional C extension, which runs handshakes, plans and messages without the GIL.
- `transport/`: sends and receives, over MPI or a simulated network, and their event loop.

A *call* is the arguments that one rank passed, and its *digest* is a 64-bit hash of them. Each of a
user's calls opens with a *handshake*, in which the ranks compare digests. A *task* is a call on
which they agree, in terms of flat arrays. Training skips the dispatcher and uses process groups
directly. Nothing here knows of models or jobs.
"""
