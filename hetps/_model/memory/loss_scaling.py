"""Dynamic loss scaling, which keeps float16's gradients from vanishing."""

import math
from collections import deque
from typing import NamedTuple

START = 2.0**15
GROWTH_INTERVAL = 2000
_MOST = 2.0**24


class LossScaleState(NamedTuple):
    """Where a `LossScale` stands between two minibatches."""

    scales: tuple[float, ...] = (START,)
    """Of the next ones."""
    clean: int = 0
    """How many in a row have not overflowed."""
    overflows: int = 0


class LossScale:
    """Each of a worker's stages has one, and they agree without a message of their own.

    All stages learn the norm of a minibatch's gradient before they update. What follows from it
    holds from `delay` minibatches later on, the first that no stage can have started yet.
    """

    def __init__(
        self, delay: int, dynamic: bool, done: int = 0, at: LossScaleState | None = None
    ) -> None:
        """It goes on from `at`, after `done` minibatches."""
        scales, self._clean, self.overflows = at or LossScaleState()
        self.dynamic, self._first = dynamic, done + 1
        self._scales = deque(scales if len(scales) == delay else scales[-1:] * delay)

    @property
    def state(self) -> LossScaleState:
        return LossScaleState(tuple(self._scales), self._clean, self.overflows)

    def of(self, minibatch: int) -> float:
        """Of one that has not been settled."""
        return self._scales[minibatch - self._first] if self.dynamic else 1.0

    def settle(self, norm: float) -> float | None:
        """The scale that the oldest minibatch ran with, or None if its gradient overflowed."""
        if not self.dynamic:
            return 1.0
        latest, used = self._scales[-1], self._scales.popleft()
        self._first, self._clean = self._first + 1, self._clean + 1 if math.isfinite(norm) else 0
        if not self._clean:
            # From the scale that failed, so that those in flight with it do not halve it again.
            latest = max(1.0, min(latest, used / 2))
            self.overflows += 1
        elif self._clean % GROWTH_INTERVAL == 0:
            latest = min(_MOST, 2 * latest)
        self._scales.append(latest)
        return used if self._clean else None
