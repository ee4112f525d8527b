"""The norm of a gradient whose parts lie on several ranks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import Channel
from hetps._comm.transport.loop import Future
from hetps._core.devices import Array, as_real
from hetps._sync.messages import NORMS


def square(gradient: Array) -> float:
    return float(as_real(gradient) @ as_real(gradient))


def norm(squares: Iterable[float]) -> float:
    """The sum is exact, so its order does not matter."""
    parts = list(squares)
    return math.sqrt(math.fsum(parts)) if all(part < 1e300 for part in parts) else math.nan


def clip_factor(norm: float, limit: float) -> float:
    """As in torch.nn.utils.clip_grad_norm_."""
    return min(limit / (norm + 1e-6), 1.0)


class GradientNorms:
    """On each of `ranks`, `callers` parts of the gradient ask for each step's norm."""

    def __init__(
        self, transport: Transport, ranks: Sequence[int], callers: int, conversation: int = 0
    ) -> None:
        self._transport, self._callers = transport, callers
        self._channels: list[Channel[list[float]]] = [
            Channel(transport, rank, NORMS, conversation, list[float])
            for rank in ranks
            if rank != transport.rank
        ]
        self._asked: defaultdict[int, list[tuple[list[float], Future[float]]]] = defaultdict(list)

    def of(self, step: int, gradients: Iterable[Array]) -> Future[float]:
        answer: Future[float] = Future()
        self._asked[step].append(([*map(square, gradients)], answer))
        if len(self._asked[step]) == self._callers:
            self._transport.loop.spawn(self._exchange(self._asked.pop(step)))
        return answer

    async def _exchange(self, asked: list[tuple[list[float], Future[float]]]) -> None:
        squares = [each for part, _ in asked for each in part]
        for channel in self._channels:
            channel.send(squares)
        for channel in self._channels:
            squares = squares + (await channel.receive())[0]
        for _, answer in asked:
            answer.set(norm(squares))
