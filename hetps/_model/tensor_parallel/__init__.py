"""Tensor parallelism: one stage *split* over a group of devices, as in AccPar.

Each linear or convolution layer is split by one of three *types*, which `types` defines. A *layout*
says which part of an activation each device has. The *leader* is the group's first device, and
alone talks to the neighbouring stages; the others are *followers*. A *shard* is a rectangle of a
weight, which the rest of hetps treats as a parameter of its own.
"""
