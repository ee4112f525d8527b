"""The one loop that runs every schedule: do the first action that is ready, or wait."""

from collections.abc import Sequence
from typing import Any, Protocol

from hetps._comm.transport.loop import Signal
from hetps._formats.trace import WAIT_FOR_PIPELINE
from hetps._model.interface import Activations
from hetps._pipeline.actions import Action, StageProgress, U
from hetps._pipeline.p2p import StageLinks


class ActionSource(Protocol):
    """Gives a stage its actions: a schedule's queue, or the choices of a split stage's leader."""

    def head(self, limit: int) -> Action | None: ...

    def remove(self, action: Action) -> None: ...


class Runner(Protocol):
    """Does the work of a stage's actions."""

    def prefetch(self, minibatch: int) -> str | None:
        """Asks for what the minibatch needs to start. Says what it still waits for, if anything."""

    def can_update(self, minibatch: int) -> bool: ...

    async def perform(self, action: Action, given: Activations) -> Activations: ...


class Tracer(Protocol):
    """Notes the spans of a stage's timeline."""

    def begin(self) -> Any: ...

    def trace(self, name: str, start: Any, minibatch: int | None) -> None:
        """Ends the span that began at `start`."""


class StageLoop:
    """Runs a stage's actions, up to a limit that another task may change at any time.

    A stage without `links` follows the leader of a split stage, which has them. It takes each
    action as ready and never pauses, or its leader would be left in the middle of a pass.
    """

    def __init__(
        self,
        progress: StageProgress,
        queues: Sequence[ActionSource],
        links: StageLinks | None,
        runner: Runner,
        changed: Signal,
    ) -> None:
        """`changed` is notified whenever something that an action may wait for has happened."""
        self.progress, self._queues, self._links = progress, queues, links
        self._runner, self._changed = runner, changed
        self.limit = progress.updated
        """The last minibatch that may run."""
        self.paused: str | None = None
        """Why it starts no action, as the trace calls it."""
        self.stopped = self.busy = False
        self.became_idle = Signal()
        self._next: tuple[str, Action | None] = ("", None)
        """What the action that it last looked at is waiting for, and that action."""

    async def run(self, tracer: Tracer) -> None:
        last = self.progress.position.minibatches.stop - 1
        while self.progress.updated < last and not self.stopped:
            obstacle, action = self.paused or WAIT_FOR_PIPELINE, None
            for queue in () if self.paused and self._links else self._queues:
                if not (head := queue.head(self.limit)):
                    continue
                action = head
                if not (obstacle := self._obstacle(action) or ""):
                    queue.remove(action)
                    start = tracer.begin()
                    await self._perform(action)
                    tracer.trace(action.work.value, start, action.minibatch)
                    break
            else:
                start, self._next = tracer.begin(), (obstacle, action)
                await self._changed.wait()
                tracer.trace(obstacle, start, None)
        self._next = ("", None)

    def activity(self) -> str:
        """What it is doing, in words, for the message about a rank that seems stuck."""
        obstacle, action = self._next
        if not action or (self.paused and not self.busy):
            return "waiting for rank 0's word to go on"
        named = f"the {action.work} of minibatch {action.minibatch}".replace("ward", "ward pass")
        if self.busy:
            return f"running {named}"
        source, placement = self.progress.position.source(action), self.progress.position.placement
        if obstacle == WAIT_FOR_PIPELINE and self._links and source is not None:
            return f"waiting for rank {self._links.ranks[placement[source]]}, for {named}"
        return f"{obstacle.replace('wait', 'waiting')}, for {named}"

    def _obstacle(self, action: Action) -> str | None:
        """What the action is waiting for, as the trace calls it."""
        # Before the input has come, so that fetching the weights overlaps the earlier stages.
        starts = self.progress.may_start(action.minibatch)
        if starts and (obstacle := self._runner.prefetch(action.minibatch)):
            return obstacle
        ready = not self._links or self.progress.is_ready(action)
        ready = ready and (action.work is not U or self._runner.can_update(action.minibatch))
        return None if ready else WAIT_FOR_PIPELINE

    async def _perform(self, action: Action) -> None:
        self.busy, self._next = True, ("", action)
        output = await self._runner.perform(action, self.progress.start(action) or Activations())
        key, target = self.progress.finish(action), self.progress.position.target(action)
        if self._links and target is not None:
            self._links.send(target, key, output)
        self.busy = False
        self.became_idle.notify()
