"""hetps for existing PyTorch scripts: a torch.distributed backend, and bounded staleness.

The names in `__all__` are the public API. Every module is private.
"""

from hetps.torch._backend import init_process_group
from hetps.torch._optimizer import DistributedOptimizer
from hetps.torch._sampler import ProportionalSampler

__all__ = ["DistributedOptimizer", "ProportionalSampler", "init_process_group"]
