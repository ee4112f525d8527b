"""The server's policy, free of arrays and I/O: requests in, orders out."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hetps._sync.hooks import Policy, checked_bound
from hetps._sync.messages import Answer, Apply, Finish, Order, Publish, Pull, Push, Request
from hetps._sync.staleness import FOREVER, Staleness


class StalenessController:
    """Orders the pushes to one block, and holds each pull back until the bound can be met.

    Every server with a part of the block obeys the same gate, so no parameter is ever served
    with a push in one half and not the other.
    """

    def __init__(
        self,
        rule: Staleness,
        start: Sequence[int],
        publish_every: int | None = None,
        delays: Sequence[int] | None = None,
        policy: Policy | None = None,
    ) -> None:
        """`start` is each worker's count of updates so far.

        With `publish_every`, weights are published after that many rounds, and at rest.
        """
        self._rule, self._publish_every, workers = rule, publish_every, len(start)
        self._rules = [replace(rule, delay=delay) for delay in delays or [rule.delay] * workers]
        self._applied, self._policy = list(start), policy
        self._clocks, self._slowest = list(start), min(start)
        """As `_applied`, but a worker that is done holds nobody back."""
        self._consult()
        self._queued: list[deque[Push]] = [deque() for _ in range(workers)]
        self._held: list[deque[int]] = [deque() for _ in range(workers)]
        self._closed: set[int] = set()
        self._halted: set[int] = set()
        self._unpublished = True

    def handle(self, worker: int, request: Request) -> Iterator[Order]:
        if isinstance(request, Push):
            self._queued[worker].append(request)
            if not self._rule.lockstep:
                yield from self._apply([worker])
            elif all(self._queued):
                # Lockstep workers pull for a round before they push the next, so the weights
                # that a pull needs have not been overwritten when it comes.
                yield from self._apply(list(range(len(self._queued))))
        elif isinstance(request, Pull):
            self._held[worker].append(request.minibatch)
        else:
            self._closed.add(worker)
            self._wind(worker)
        yield from self._release(worker)
        yield from self._publish_at_rest()
        if len(self._closed) == len(self._applied):
            yield Finish()

    def laggards(self) -> list[int]:
        """The workers whose turn it is: they have neither closed nor a pull waiting here."""
        return [n for n, held in enumerate(self._held) if not held and n not in self._closed]

    def _apply(self, workers: list[int]) -> Iterator[Order]:
        before = min(self._applied)
        for worker in workers:
            push = self._queued[worker].popleft()
            self._applied[worker] = push.last
            self._wind(worker)
            if push.halt:
                self._halted.add(worker)
            yield Apply(worker)
        self._unpublished = True
        self._consult()
        every = self._publish_every
        if every and min(self._applied) // every > before // every:
            yield Publish(at_rest=False)

    def _consult(self) -> None:
        if self._policy:
            clocks = tuple(applied // self._rule.wave for applied in self._applied)
            bound = checked_bound(self._policy(clocks), self._rule.bound or 0)
            self._rules = [replace(rule, bound=bound) for rule in self._rules]

    def _wind(self, worker: int) -> None:
        self._clocks[worker] = FOREVER if self._done(worker) else self._applied[worker]

    def _done(self, worker: int) -> bool:
        return worker in self._closed and not self._queued[worker]

    def _release(self, asking: int) -> Iterator[Order]:
        """Other workers' pulls are looked at only when what holds them back has changed."""
        slowest = min(self._clocks)
        moved, self._slowest = slowest != self._slowest or self._policy, slowest
        for worker in range(len(self._held)) if moved else [asking]:
            held, rule = self._held[worker], self._rules[worker]
            while held and held[0] <= (serves_until := rule.last_served_by(slowest)):
                held.popleft()
                yield Answer(
                    worker, min(serves_until, FOREVER), rule.bound if self._policy else None
                )

    def _publish_at_rest(self) -> Iterator[Order]:
        workers = range(len(self._applied))
        resting = all(worker in self._halted or self._done(worker) for worker in workers)
        if self._publish_every and self._unpublished and resting:
            self._unpublished = False
            self._halted.clear()
            yield Publish(at_rest=True)
