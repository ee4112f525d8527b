"""Frees the communicators that a program has dropped without closing them.

Freeing is collective, but the garbage collector runs at another moment on each rank, on any
thread, and perhaps while other ranks wait for this one. So a dropped communicator gives up only
what is local, and is noted here. It is closed when all its ranks next meet to make a communicator,
provided that all of them have dropped it.
"""

import atexit
import os
from collections import Counter

from hetps._comm.dispatcher import Dispatcher
from hetps._comm.transport.world import load_mpi
from hetps._core.errors import PeerTimeoutError
from hetps._core.log import logger

# Both by `Dispatcher.identity`, which is the same on all ranks, and so gives them one order.
_open: dict[str, Dispatcher] = {}
_dropped: dict[str, Dispatcher] = {}
_PROCESS = os.getpid()


def register(dispatcher: Dispatcher) -> None:
    """Notes a new communicator, so that its sends are flushed at exit."""
    _open[dispatcher.identity] = dispatcher


def close(dispatcher: Dispatcher) -> None:
    """Call on every rank of `dispatcher`."""
    dispatcher.close()
    del _open[dispatcher.identity]


def drop(dispatcher: Dispatcher) -> None:
    """Neither waits nor calls MPI, so a finalizer may call it."""
    dispatcher.retire()
    _dropped[dispatcher.identity] = dispatcher


def close_dropped(meeting: Dispatcher, call: str) -> None:
    """Closes the communicators that all of their ranks have dropped.

    Call it on every rank of `meeting`, once all are known to have arrived.
    """
    # Taken out, so that no other thread offers the same ones at another meeting.
    mine = {key: dispatcher for key in list(_dropped) if (dispatcher := _dropped.pop(key, None))}
    try:
        offers = Counter(key for keys in meeting.share(call, list(mine), list[str]) for key in keys)
        for key in sorted(key for key in mine if offers[key] == mine[key].team.size):
            mine[key].transport.timeout = meeting.transport.timeout
            meeting.guard(call, close, mine.pop(key))
    finally:
        _dropped.update(mine)


@atexit.register
def _at_exit() -> None:
    """Other ranks may be far from done. MPI itself frees its communicators as it ends."""
    if os.getpid() != _PROCESS:
        return
    dispatchers = [dispatcher for _, dispatcher in sorted(_open.items())]
    for dispatcher in dispatchers if dispatchers and not load_mpi().Is_finalized() else ():
        try:
            dispatcher.flush()
        except PeerTimeoutError as error:
            logger.info("in the last send, %s", error)
    for dispatcher in dispatchers:
        dispatcher.close_group()
