"""Point-to-point messages between ranks, and the event loop that waits for them.

A *transport* is one rank's end of a network: it sends and receives buffers without blocking. A
*topic* is a family of message tags. A *channel* carries typed headers and arrays to one peer.

- `base`, `loop`, `channel`: the interface, the event loop, and typed messages.
- `mpi`, `gpu`, `routes`, `subgroup`: transports for host buffers, GPU buffers and some ranks.
- `simulated`, `network`: all ranks in one process, on a virtual clock.
- `endpoint`: the C extension's sends and receives, by MPI and through queues in shared memory.
- `shared_memory`, `loans`, `dev_shm`: memory that the ranks of one host share.
- `world`, `departures`, `roll_call`, `supervisor`: the MPI job, and which ranks are in it.
"""
