"""Dynamic loss scaling, which keeps float16's gradients from vanishing."""

import math
from collections import deque
from typing import NamedTuple

START = 2.0**15
GROWTH_INTERVAL = 2000
_MOST = 2.0**24


class LossScaleState(NamedTuple):
    """The state of a `LossScale` between two minibatches, as a checkpoint stores it."""

    scales: tuple[float, ...] = (START,)
    """The scales of the next minibatches, in order."""
    clean: int = 0
    """How many minibatches in a row have not overflowed."""
    overflows: int = 0


class LossScale:
    """Halves the loss scale after an overflow and doubles it after a clean run, as `GradScaler`.

    Each of a worker's stages has one. They agree without messages of their own, since all stages
    learn the norm of a minibatch's gradient before they update. A new scale applies `delay`
    minibatches later, from the first minibatch that no stage can have started yet.
    """

    def __init__(
        self, delay: int, dynamic: bool, done: int = 0, at: LossScaleState | None = None
    ) -> None:
        """Resumes from `at`, after `done` minibatches. Unless `dynamic`, the scale is 1."""
        scales, self._clean, self.overflows = at or LossScaleState()
        self.dynamic, self._first = dynamic, done + 1
        self._scales = deque(scales if len(scales) == delay else scales[-1:] * delay)

    @property
    def state(self) -> LossScaleState:
        return LossScaleState(tuple(self._scales), self._clean, self.overflows)

    def of(self, minibatch: int) -> float:
        """The scale of a minibatch that has not been settled yet."""
        return self._scales[minibatch - self._first] if self.dynamic else 1.0

    def settle(self, norm: float) -> float | None:
        """Takes the oldest minibatch's gradient norm. Returns its scale, or None on overflow."""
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
