"""A stage's ties to the stages before and after it."""

from hetps._comm.transport.base import Topic, Transport
from hetps._comm.transport.channel import Channel
from hetps._comm.transport.loop import Signal
from hetps._core.devices import Device
from hetps._model.interface import Activations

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
        self.arrived: dict[Piece, Activations] = {}

    def send(self, piece: Piece, values: Activations) -> None:
        self._outgoing.send((piece, values.outline, values.loss_count), *values.arrays)

    def close(self) -> None:
        self._outgoing.send(None)

    async def run(self) -> None:
        while True:
            header, arrays = await self._incoming.receive(self._device.empty)
            if header is None:
                return
            self.arrived[header[0]] = Activations(tuple(arrays), *header[1:])
            self._changed.notify()
