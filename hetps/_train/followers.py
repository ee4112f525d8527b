"""Keeps a split stage's devices in step: the leader chooses each action, and the rest follow."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hetps._comm.transport.base import Topic, Transport
from hetps._comm.transport.channel import Channel
from hetps._comm.transport.loop import Signal
from hetps._pipeline.actions import Action

_ACTIONS = Topic(7)


class _Order(NamedTuple):
    """The next action, as the leader announces it."""

    action: Action
    limit: int | None
    """The minibatch at which the worker is to halt; or None, to give only its gradient's norm."""
    loss_count: float


class Leader:
    """Announces each action to the stage's other devices. An unsplit stage has none."""

    def __init__(self, transport: Transport, followers: Sequence[int]) -> None:
        self._channels: list[Channel[None]] = [Channel(transport, n, _ACTIONS) for n in followers]

    def announce(self, action: Action, limit: int | None, loss_count: float = 0.0) -> None:
        for channel in self._channels:
            channel.send(_Order(action, limit, loss_count))

    def close(self) -> None:
        for channel in self._channels:
            channel.send(None)


class Follower:
    """The `ActionSource` of a device that follows: a queue of the leader's announcements."""

    def __init__(
        self, transport: Transport, leader: int, changed: Signal, give_norm: Callable[[int], object]
    ) -> None:
        self._channel = Channel[_Order | None](transport, leader, _ACTIONS, 0, _Order | None)
        self._orders: deque[_Order] = deque()
        self._changed, self._give_norm = changed, give_norm
        self.limit: int | None = None
        self.loss_count = 0.0

    def head(self, limit: int) -> Action | None:
        while self._orders and self._orders[0].limit is None:
            self._give_norm(self._orders.popleft().action.minibatch)
        return self._orders[0].action if self._orders else None

    def remove(self, action: Action) -> None:
        _, self.limit, self.loss_count = self._orders.popleft()

    async def run(self) -> None:
        while order := (await self._channel.receive())[0]:
            self._orders.append(order)
            self._changed.notify()
