"""The commands that the coordinator sends to the other ranks, and the topics of a run."""

import msgspec

from hetps._comm.transport.base import Topic

COMMANDS, LOGS, BUFFERS, TRAIN_STATE = map(Topic, range(13, 17))


class Pause(msgspec.Struct, tag=True):
    """Start no more actions, and report the last minibatch that you started."""

    why: str
    """The name of the pause in the trace."""


class Run(msgspec.Struct, tag=True):
    """Go on, up to and including minibatch `limit`: the end of a wave, or of the run."""

    limit: int


class Save(msgspec.Struct, tag=True):
    """Run up to your limit, send your state dict, and then report as for a `Pause`."""


class Stop(msgspec.Struct, tag=True):
    """Close and leave. It comes only when every stage is at its limit."""


Command = Pause | Run | Save | Stop
"""A server gets only the last two."""
