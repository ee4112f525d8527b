"""The norm of a gradient whose parts lie on several ranks."""

import math
from collections import defaultdict
from collections.abc import Iterable

from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import Channel
from hetps._comm.transport.loop import Future
from hetps._core.devices import Array, as_real
from hetps._sync.messages import NORMS

_Squares = list[float]


def square(gradient: Array) -> float:
    """The squared L2 norm."""
    return float(as_real(gradient) @ as_real(gradient))


def norm(squares: Iterable[float]) -> float:
    """The L2 norm, from the parts' squared norms. The sum is exact, so their order is free."""
    parts = list(squares)
    return math.sqrt(math.fsum(parts)) if all(part < 1e300 for part in parts) else math.nan


def clip_factor(norm: float, limit: float) -> float:
    """As in torch.nn.utils.clip_grad_norm_."""
    return min(limit / (norm + 1e-6), 1.0)


class GradientNorms:
    """Computes the global L2 norm of each step's gradient, on every rank that has a part of it.

    Once `of` has been called `callers` times for a step, this rank exchanges its squared norms with
    the other `ranks`. `index` keeps the messages of two instances apart.
    """

    def __init__(
        self, transport: Transport, ranks: list[int], callers: int, index: int = 0
    ) -> None:
        self._transport, self._callers = transport, callers
        others = (rank for rank in ranks if rank != transport.rank)
        self._channels = [Channel[_Squares](transport, n, NORMS, index, _Squares) for n in others]
        self._asked: defaultdict[int, list[tuple[_Squares, Future[float]]]] = defaultdict(list)

    def of(self, step: int, gradients: Iterable[Array]) -> Future[float]:
        """Contributes one caller's `gradients`, and returns the norm of the whole."""
        answer: Future[float] = Future()
        self._asked[step].append(([*map(square, gradients)], answer))
        if len(self._asked[step]) == self._callers:
            self._transport.loop.spawn(self._exchange(self._asked.pop(step)))
        return answer

    async def _exchange(self, asked: list[tuple[_Squares, Future[float]]]) -> None:
        squares = [each for part, _ in asked for each in part]
        for channel in self._channels:
            channel.send(squares)
        for channel in self._channels:
            squares = squares + (await channel.receive())[0]
        for _, answer in asked:
            answer.set(norm(squares))
