"""What the chief tells the stages."""

import msgspec


class Pause(msgspec.Struct, tag=True):
    """Start nothing more, and report your position."""


class Run(msgspec.Struct, tag=True):
    """Go on, up to and including minibatch `limit`: the end of a wave, or of the run."""

    limit: int


class Stop(msgspec.Struct, tag=True):
    """Close and leave. It comes only when every stage is at its limit."""


Command = Pause | Run | Stop
