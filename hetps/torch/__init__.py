"""hetps for existing PyTorch scripts: a torch.distributed backend, and bounded staleness."""

from hetps.torch._backend import init_process_group

__all__ = ["init_process_group"]
