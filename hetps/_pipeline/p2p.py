"""Carries activations and their gradients between the stages of a pipeline."""

from collections.abc import Sequence

from hetps._comm.transport.base import Topic, Transport
from hetps._comm.transport.channel import Channel
from hetps._comm.transport.loop import Signal
from hetps._core.devices import Device
from hetps._model.interface import Activations
from hetps._pipeline.actions import PassKey, StageProgress

_OUTPUTS = Topic(6)
_Header = tuple[PassKey, str, float] | None


class StageLinks:
    """A stage's channels to the stages that run the parts next to its own.

    Its task `run` receives in the background, and hands what arrives to the stage's progress.
    """

    def __init__(
        self,
        transport: Transport,
        device: Device,
        ranks: Sequence[int],
        progress: StageProgress,
        changed: Signal,
    ) -> None:
        """`ranks` has the rank of each stage. `changed` is notified when something has arrived."""
        self._transport, self._device, self._progress = transport, device, progress
        self.ranks, self._changed, at = ranks, changed, progress.position
        near = {stage for n in at.parts for stage in at.placement[max(0, n - 1) : n + 2]}
        self._channels: dict[int, Channel[_Header]] = {
            stage: Channel(transport, ranks[stage], _OUTPUTS, incoming=_Header)
            for stage in sorted(near - {at.stage})
        }

    def send(self, part: int, key: PassKey, output: Activations) -> None:
        """To the stage that has `part`, which may be this one."""
        if channel := self._channels.get(self._progress.position.placement[part]):
            channel.send((key, output.outline, output.loss_count), *output.arrays)
        else:
            self._progress.put(key, output)

    def close(self) -> None:
        for channel in self._channels.values():
            channel.send(None)

    async def run(self) -> None:
        """Returns once the other stages have closed."""
        await self._transport.loop.gather(map(self._listen, self._channels.values()))

    async def _listen(self, channel: Channel[_Header]) -> None:
        while True:
            header, arrays = await channel.receive(self._device.empty)
            if header is None:
                return
            self._progress.put(header[0], Activations(tuple(arrays), *header[1:]))
            self._changed.notify()
