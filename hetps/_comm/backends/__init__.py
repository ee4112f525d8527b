"""The backends, which run a collective once the ranks agree on it.

- `plans`, `executor`: hetps's own algorithms, as sends and receives over any transport.
- `handshake`, `shared_memory`: the algorithm "direct", whose data travels with the digests.
- `native`, `lowering`: both of those in the C extension, and plans as flat arrays for it.
- `mpi`: that library's own collectives.
- `gpu/`: plans as one kernel launch, and NCCL.

A *slice* is the part of a long chunk that goes through a plan at one time. A *round* is one
exchange of messages in a handshake.
"""
