"""What the chief tells the other ranks."""

import msgspec

from hetps._comm.transport.base import Topic

COMMANDS, LOGS, BUFFERS, TRAIN_STATE = map(Topic, range(13, 17))


class Pause(msgspec.Struct, tag=True):
    """Start nothing more, and report your position."""

    why: str
    """As the trace calls it."""


class Run(msgspec.Struct, tag=True):
    """Go on, up to and including minibatch `limit`: the end of a wave, or of the run."""

    limit: int


class Save(msgspec.Struct, tag=True):
    """Come to rest at your limit, send your belongings, and report your position."""


class Stop(msgspec.Struct, tag=True):
    """Close and leave. It comes only when every stage is at its limit."""


Command = Pause | Run | Save | Stop
"""A server gets only the last two."""
