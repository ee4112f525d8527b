"""Which CuPy and NCCL wheels belong in this environment, and whether the installed ones match.

Each comes in one wheel for CUDA 12 and one for CUDA 13. The two write the same files, and pip
does not notice. PyTorch brings NCCL with it, so where there is a PyTorch, its CUDA decides.
"""

import re
from importlib import metadata

_CUDAS = ("12", "13")
_CUPY, _NCCL = "cupy-cuda{}x", "nvidia-nccl-cu{}"


def advice() -> str:
    """How to install the right CuPy, as part of an error message."""
    if pytorch := _nccl_of_pytorch():
        return f"install hetps[cuda{pytorch[1]}], to match PyTorch's CUDA"
    return "install hetps[cuda12] or hetps[cuda13], for the CUDA version that nvidia-smi shows"


def nccl_advice(cuda: int) -> str:
    """How to get NCCL for a CuPy that was built for that major version of CUDA."""
    pytorch = _nccl_of_pytorch()
    return mismatch() or f"pip install {pytorch[0] if pytorch else _NCCL.format(cuda)}"


def mismatch() -> str | None:
    """If wheels for two versions of CUDA are installed, how to get one matching set."""
    wheels = {
        name: cuda
        for pattern in (_CUPY, _NCCL)
        for cuda in _CUDAS
        if any(metadata.distributions(name=(name := pattern.format(cuda))))
    }
    pytorch = _nccl_of_pytorch()
    wanted = {pytorch[1]} if pytorch else set()
    if not wheels or len({*wheels.values(), *wanted}) == 1:
        return None
    cuda = pytorch[1] if pytorch else next(iter(wheels.values()))
    found = ", ".join([*wheels, *(f"a PyTorch for CUDA {each}" for each in wanted)])
    # Told of PyTorch, pip also puts back the versions of NCCL and of CUDA's libraries that it pins.
    cure = f"hetps[cuda{cuda},torch]" if pytorch else f"hetps[cuda{cuda}] and {_NCCL.format(cuda)}"
    # All must go, since removing either of a pair deletes the files of the other.
    return (
        f"these are for different versions of CUDA: {found}. Run `pip uninstall "
        f"{' '.join(wheels)}`, then install {cure}"
    )


def _nccl_of_pytorch() -> re.Match[str] | None:
    """PyTorch's requirement of NCCL, with the CUDA version as group 1. Imports nothing."""
    torch = next(iter(metadata.distributions(name="torch")), None)
    requirements = "\n".join(torch.requires or ()) if torch else ""
    return re.search(r"^nvidia-nccl-cu(\d+)(?:==[\w.]+)?", requirements, re.M)
