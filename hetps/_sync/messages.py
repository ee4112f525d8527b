"""The headers that workers and servers exchange about one block."""

import math
from collections.abc import Sequence

import msgspec

from hetps._comm.transport.base import Topic

REQUESTS, ORDERS, SNAPSHOTS, PUBLICATIONS, NORMS = map(Topic, range(8, 13))


class _Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    """The base class of the headers. Their class name travels as a tag."""


class GradientInfo(msgspec.Struct, array_like=True, frozen=True):
    """What `bsp` must know of a worker's gradient, besides its values, to add it to others'."""

    count: float = 0.0
    """Of the loss: samples, tokens or the like."""
    unused: frozenset[str] = frozenset()
    """The block's parameters that got no gradient."""


def pooled(infos: Sequence[GradientInfo]) -> GradientInfo:
    """The `GradientInfo` of the sum of several gradients."""
    unused = frozenset.intersection(*(each.unused for each in infos))
    return GradientInfo(math.fsum(each.count for each in infos), unused)


class Push(_Message, frozen=True):
    """A worker's request to add the summed update of minibatches `first` to `last`."""

    first: int
    last: int
    halt: bool = False
    """The worker has been told to stop here for now."""
    sees: tuple[int, ...] = ()
    """For `optimizer.custom`: the updates in the weights that `last` ran on, which come along."""
    gradient: GradientInfo = GradientInfo()
    share: float = 1.0
    """What the server multiplies it by. Under `diloco`, updates travel whole."""


class Pull(_Message, frozen=True):
    """A worker's request for weights on which `minibatch` may run."""

    minibatch: int


class Close(_Message, frozen=True):
    """The worker will push and pull no more."""


Request = Push | Pull | Close


class Apply(_Message, frozen=True):
    """An order to a server: add the worker's next push to the weights."""

    worker: int
    ends_round: bool = True


class Answer(_Message, frozen=True):
    """An order to a server: send the worker the current weights, as a `Snapshot`."""

    worker: int
    serves_until: int
    bound: int | None = None


class Publish(_Message, frozen=True):
    """An order to a server: send the coordinator the current weights, as a `Publication`."""

    quiescent: bool


class Finish(_Message, frozen=True):
    """The last order: every worker has closed."""


Order = Apply | Answer | Publish | Finish


class Group(_Message, frozen=True):
    """An order to workers: average your weights, each after `steps` of its own updates."""

    number: int
    members: tuple[int, ...]
    steps: tuple[int, ...]
    resting: tuple[int, ...]


class Snapshot(_Message, frozen=True):
    """The header of pulled weights, which hold updates 1 to `sees[j]` of each worker j."""

    sees: tuple[int, ...]
    serves_until: int
    """The last minibatch that the bound allows on these weights."""
    bound: int | None = None
    """D, if a policy chose it."""


class Publication(_Message, frozen=True):
    """The header of global weights that the coordinator is to evaluate or save."""

    sees: tuple[int, ...]
    quiescent: bool
    """Every worker has halted or closed, so these weights hold every update made."""
