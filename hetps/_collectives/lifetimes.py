"""Frees the communicators that a program has dropped without closing them.

Freeing is collective, but the garbage collector runs at another moment on each rank, on any
thread, and perhaps while other ranks wait for this one. So a dropped communicator gives up only
what is local, and is noted here. It is closed when all its ranks next meet to make a communicator,
provided that all of them have dropped it.
"""

import atexit
import os
import sys
from collections import Counter

from hetps._collectives.engine import Engine
from hetps._errors import PeerTimeoutError
from hetps._transport.world import load_mpi

# Both by `Engine.identity`, which is the same on all ranks, and so gives them one order.
_open: dict[str, Engine] = {}
_dropped: dict[str, Engine] = {}
_PROCESS = os.getpid()


def register(engine: Engine) -> None:
    _open[engine.identity] = engine


def close(engine: Engine) -> None:
    """Call on every rank of `engine`."""
    engine.close()
    del _open[engine.identity]


def drop(engine: Engine) -> None:
    """Neither waits nor calls MPI, so a finalizer may call it."""
    engine.retire()
    _dropped[engine.identity] = engine


def close_dropped(meeting: Engine, call: str) -> None:
    """Call on every rank of `meeting`, once they know that all are here."""
    # Taken out, so that no other thread offers the same ones at another meeting.
    mine = {key: engine for key in list(_dropped) if (engine := _dropped.pop(key, None))}
    try:
        offers = Counter(key for keys in meeting.share(call, list(mine), list[str]) for key in keys)
        for key in sorted(key for key, engine in mine.items() if offers[key] == engine.team.size):
            mine[key].transport.timeout = meeting.transport.timeout
            meeting.guard(call, close, mine.pop(key))
    finally:
        _dropped.update(mine)


@atexit.register
def _at_exit() -> None:
    """Other ranks may be far from done. MPI itself frees its communicators as it ends."""
    if os.getpid() != _PROCESS:
        return
    engines = [engine for _, engine in sorted(_open.items())]
    for engine in engines if engines and not load_mpi().Is_finalized() else ():
        try:
            engine.flush()
        except PeerTimeoutError as error:
            print(f"hetps: in the last send, {error}", file=sys.stderr)
    for engine in engines:
        engine.close_nccl()
