"""Pipelined training on unequal devices, and fast collectives, over MPI.

The names in `__all__` are the public API. Every module but `hetps.torch` is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from hetps._comm.transport.dev_shm import spare_dev_shm as _spare_dev_shm
from hetps._core.errors import HetpsError, MismatchError, PeerTimeoutError
from hetps._core.version import __version__ as __version__

if TYPE_CHECKING:
    from hetps._api.parameter_server import ParameterServer
    from hetps._api.train import train
    from hetps._comm.algorithms.plan import Plan, Step
    from hetps._comm.algorithms.registry import register_algorithm
    from hetps._comm.communicator import Communicator, init
    from hetps._comm.nonblocking import Handle
    from hetps._pipeline.actions import Action
    from hetps._pipeline.registry import register_schedule
    from hetps._pipeline.schedule import Schedule
    from hetps._sync.hooks import Update

__all__ = [
    "Action",
    "Communicator",
    "Handle",
    "HetpsError",
    "MismatchError",
    "ParameterServer",
    "PeerTimeoutError",
    "Plan",
    "Schedule",
    "Step",
    "Update",
    "init",
    "register_algorithm",
    "register_schedule",
    "train",
]

_spare_dev_shm()  # Here, since the program may start MPI itself, by importing mpi4py.

# Loaded on first use, so that a launcher or a data loader's child imports next to nothing.
_LAZY = {
    "Action": "hetps._pipeline.actions",
    "Schedule": "hetps._pipeline.schedule",
    "register_schedule": "hetps._pipeline.registry",
    "Communicator": "hetps._comm.communicator",
    "ParameterServer": "hetps._api.parameter_server",
    "Handle": "hetps._comm.nonblocking",
    "Plan": "hetps._comm.algorithms.plan",
    "Step": "hetps._comm.algorithms.plan",
    "Update": "hetps._sync.hooks",
    "train": "hetps._api.train",
    "init": "hetps._comm.communicator",
    "register_algorithm": "hetps._comm.algorithms.registry",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'hetps' has no attribute {name!r}")
    return getattr(_import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
