"""Times collectives and links, checks their results, and compares them with other tools' results.

- An *implementation* is hetps, one of its algorithms, or a *peer*: MPI's own call, or NCCL's.
- A *case* is one collective at one size, dtype, op and root.
- A *round* times each implementation once, so that noise hits them all alike.
- As in nccl-tests, *algbw* is the size over the time, and *busbw* is algbw scaled to the
  traffic on the busiest link.
"""
