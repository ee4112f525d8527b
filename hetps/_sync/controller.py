"""Decides when a parameter server applies a push and when it answers a pull."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hetps._sync.hooks import Policy, checked_bound
from hetps._sync.messages import Answer, Apply, Finish, Order, Publish, Pull, Push, Request
from hetps._sync.staleness import FOREVER, Staleness


class StalenessController:
    """Enforces the global staleness bound D for one block of parameters.

    It counts the updates that each worker has pushed, and delays a worker's pull until the slowest
    worker is at most D waves behind it. It does no I/O: the block's first server feeds it requests,
    and all of the block's servers carry out the orders that it returns. So a parameter is never
    served with a push in one part and not in another.
    """

    def __init__(
        self,
        rule: Staleness,
        start: Sequence[int],
        publish_every: int | None = None,
        delays: Sequence[int] | None = None,
        policy: Policy | None = None,
    ) -> None:
        """`start` is each worker's count of updates so far, and `delays` its pipeline's delay.

        With `publish_every`, the weights are published after that many rounds, and whenever the run
        is quiescent.
        """
        self._rule, self._publish_every, workers = rule, publish_every, len(start)
        self._rules = [replace(rule, delay=delay) for delay in delays or [rule.delay] * workers]
        self._applied, self._policy = list(start), policy
        self._clocks, self._slowest = list(start), min(start)
        """As `_applied`, but a worker that is done holds nobody back."""
        self._consult_policy()
        self._queued: list[deque[Push]] = [deque() for _ in range(workers)]
        self._held: list[deque[int]] = [deque() for _ in range(workers)]
        self._closed: set[int] = set()
        self._halted: set[int] = set()
        self._unpublished = True

    def handle(self, worker: int, request: Request) -> Iterator[Order]:
        if isinstance(request, Push):
            self._queued[worker].append(request)
        elif isinstance(request, Pull):
            self._held[worker].append(request.minibatch)
        else:
            self._closed.add(worker)
            self._set_clock(worker)
        while due := self._due(worker):
            if self._rule.lockstep:  # These weights are about to be overwritten.
                yield from self._release(worker)
            yield from self._apply(due)
        yield from self._release(worker)
        yield from self._publish_if_quiescent()
        if len(self._closed) == len(self._applied):
            yield Finish()

    def laggards(self) -> list[int]:
        """The workers whose turn it is: they have neither closed nor a pull waiting here."""
        return [n for n, held in enumerate(self._held) if not held and n not in self._closed]

    def _due(self, sender: int) -> list[int]:
        """The workers whose next pushes are to be applied now."""
        if not self._rule.lockstep:
            return [sender] if self._queued[sender] else []
        # Lockstep workers pull for a round before they push the next, so the weights that a pull
        # needs are still there when it comes.
        left = [worker for worker in range(len(self._queued)) if not self._done(worker)]
        return left if all(self._queued[worker] for worker in left) else []

    def _apply(self, workers: list[int]) -> Iterator[Order]:
        before = min(self._applied)
        for worker in workers:
            push = self._queued[worker].popleft()
            self._applied[worker] = push.last
            self._set_clock(worker)
            if push.halt:
                self._halted.add(worker)
            yield Apply(worker, ends_round=worker == workers[-1])
        self._unpublished = True
        self._consult_policy()
        every = self._publish_every
        if every and min(self._applied) // every > before // every:
            yield Publish(quiescent=False)

    def _consult_policy(self) -> None:
        if self._policy:
            clocks = tuple(applied // self._rule.wave for applied in self._applied)
            bound = checked_bound(self._policy(clocks), self._rule.bound or 0)
            self._rules = [replace(rule, bound=bound) for rule in self._rules]

    def _set_clock(self, worker: int) -> None:
        self._clocks[worker] = FOREVER if self._done(worker) else self._applied[worker]

    def _done(self, worker: int) -> bool:
        return worker in self._closed and not self._queued[worker]

    def _release(self, asking: int) -> Iterator[Order]:
        """Answers the pulls that the bound allows. Others' are checked only if it has moved."""
        slowest = min(self._clocks)
        moved, self._slowest = slowest != self._slowest or self._policy, slowest
        for worker in range(len(self._held)) if moved else [asking]:
            held, rule = self._held[worker], self._rules[worker]
            while held and held[0] <= (serves_until := rule.last_served_by(slowest)):
                held.popleft()
                bound = rule.bound if self._policy else None
                yield Answer(worker, min(serves_until, FOREVER), bound)

    def _publish_if_quiescent(self) -> Iterator[Order]:
        workers = range(len(self._applied))
        quiescent = all(worker in self._halted or self._done(worker) for worker in workers)
        if self._publish_every and self._unpublished and quiescent:
            self._unpublished = False
            self._halted.clear()
            yield Publish(quiescent=True)
