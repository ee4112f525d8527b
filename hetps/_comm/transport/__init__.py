"""Moving buffers between ranks, over MPI or a simulated network, and waiting for them."""
