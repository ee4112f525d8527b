"""Wrappers that reduce a stage's memory, and the parts of 16-bit training.

*Recomputation* saves only a stage's inputs, and runs the forward pass again before the backward
pass. *Offloading*, which a job calls `swap`, moves saved activations off the device. In *16-bit
training*, activations and their gradients are rounded, saved and sent in 16 bits, while the weights
and the arithmetic stay in float32.
"""
