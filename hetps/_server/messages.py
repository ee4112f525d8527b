"""The headers that workers and servers exchange about one block."""

import msgspec


class _Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    pass


class Push(_Message, frozen=True):
    """Comes with the summed update of minibatches `first` to `last`."""

    first: int
    last: int
    halt: bool = False
    """The worker has been told to stop here for now."""


class Pull(_Message, frozen=True):
    """Asks for weights on which `minibatch` may run."""

    minibatch: int


class Close(_Message, frozen=True):
    """The worker will push and pull no more."""


Request = Push | Pull | Close


class Apply(_Message, frozen=True):
    """Add the worker's next push."""

    worker: int


class Answer(_Message, frozen=True):
    """Send the worker the weights as they are now."""

    worker: int
    serves_until: int


class Publish(_Message, frozen=True):
    """Send the weights as they are now to be evaluated."""

    at_rest: bool


class Finish(_Message, frozen=True):
    pass


Order = Apply | Answer | Publish | Finish


class Snapshot(_Message, frozen=True):
    """Comes with weights that hold updates 1 to `sees[j]` of each worker j."""

    sees: tuple[int, ...]
    serves_until: int
    """The last minibatch that the bound allows on these weights."""


class Publication(_Message, frozen=True):
    """Comes with global weights to evaluate."""

    sees: tuple[int, ...]
    at_rest: bool
    """Every worker has halted or closed, so these weights hold every update made."""
