"""A stage's ties to the stages before and after it."""

from hetps._devices import Device
from hetps._nn.model import Values
from hetps._transport.base import Topic, Transport
from hetps._transport.channel import Channel
from hetps._transport.loop import Signal

Piece = tuple[int, int, int]
"""A minibatch, a micro-batch, and the part of the model that has run on it."""
_Header = tuple[Piece, str, float] | None


class Neighbour:
    """What it sends is received in the background."""

    def __init__(
        self, transport: Transport, device: Device, peer: int, is_later: bool, changed: Signal
    ) -> None:
        sends, gets = (Topic.GRADIENT, Topic.ACTIVATION)[:: 1 if is_later else -1]
        self._outgoing: Channel[None] = Channel(transport, peer, gets)
        self._incoming: Channel[_Header] = Channel(transport, peer, sends, 0, _Header)
        self.peer, self._changed, self._device = peer, changed, device
        self.arrived: dict[Piece, Values] = {}

    def send(self, piece: Piece, values: Values) -> None:
        self._outgoing.send((piece, values.outline, values.loss_count), *values.arrays)

    def close(self) -> None:
        self._outgoing.send(None)

    async def run(self) -> None:
        while True:
            header, arrays = await self._incoming.receive(self._device.empty)
            if header is None:
                return
            self.arrived[header[0]] = Values(tuple(arrays), *header[1:])
            self._changed.notify()
