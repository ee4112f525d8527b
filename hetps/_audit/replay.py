"""Recomputes a run in one process, from nothing but its job, its data and its record.

There is no pipeline, server or rule here: each minibatch runs through the whole model on the sum
of the updates that the record names. Sums are taken in the run's order. Training magnifies any
difference in rounding, so only the very same arithmetic can vouch for a long run.
"""

from collections import deque

import numpy as np

from hetps._audit.history import History
from hetps._audit.holders import Holder, Pushed, holders
from hetps._data.feed import Feed
from hetps._devices import Array
from hetps._layout import named
from hetps._nn.model import Context, Values
from hetps._nn.tiled import Tiled
from hetps._record import Use
from hetps._runtime.blueprint import Blueprint
from hetps._server.norms import norm, square


class ImpossibleOrder(Exception):
    """Minibatches saw each other's updates, so none can have been first."""


def replay(blueprint: Blueprint, feed: Feed, history: History) -> dict[str, Array]:
    """The final weights, with worker 0's state. The history must have passed its checks."""
    weights = holders(blueprint, history)
    workers = [_Worker(blueprint, feed, history, n) for n in range(len(history.totals))]
    while busy := [worker for worker in workers if worker.uses]:
        if not sum(worker.try_next(weights) for worker in busy):
            use = busy[0].uses[0]
            raise ImpossibleOrder(
                f"minibatch {use.minibatch} of worker {use.worker} saw updates that were "
                "made after its own"
            )
    for block in weights:
        block.reach(None)
    final = named(blueprint.blocks, (block.values for block in weights))
    return blueprint.model.for_saving(blueprint.untiled(final) | workers[0].state)


class _Worker:
    def __init__(self, blueprint: Blueprint, feed: Feed, history: History, number: int) -> None:
        self._blueprint, self._feed, self._history = blueprint, feed, history
        self._number, self._wave = number, history.header.rule.wave
        self._model, self._scale = blueprint.whole(number), blueprint.loss_scale()
        if blueprint.mosaics:
            self._model = Tiled(self._model, blueprint.mosaics)
        self.state = blueprint.starting_state(blueprint.model.state)
        self._optimizers = [blueprint.optimizer() for _ in blueprint.blocks]
        self._sums: list[dict[int, Array]] = [{} for _ in blueprint.blocks]
        """Per block and minibatch: its update plus the earlier ones of its wave."""
        self.uses = deque(use for use in history.forward if use.worker == number)

    def try_next(self, weights: list[Holder]) -> bool:
        states = [self._history.snapshot_of(self.uses[block]) for block in range(len(weights))]
        if not all(block.reach(state) for block, state in zip(weights, states, strict=True)):
            return False
        uses, settings = [self.uses.popleft() for _ in weights], self._blueprint.job.optimizer
        versions = [
            self._version(block.take(state), use)
            for block, state, use in zip(weights, states, uses, strict=True)
        ]
        minibatch = uses[0].minibatch
        gradients = self._gradients(versions, minibatch)
        size = norm(map(square, gradients)) if self._blueprint.needs_norms else 0
        factor = self._blueprint.factor(size, self._scale)
        for block, gradient in enumerate(gradients):
            optimizer, sums = self._optimizers[block], self._sums[block]
            update = self._blueprint.contribution(
                optimizer, gradient, versions[block], self._number, minibatch, factor
            )
            starts_wave = (minibatch - 1) % self._wave == 0
            sums[minibatch] = update if starts_wave else sums[minibatch - 1] + update
            if minibatch % self._wave == 0 or not self.uses:
                stale = versions[block] if settings.custom else None
                pushed = Pushed(sums[minibatch], uses[block], stale)
                weights[block].pushes[self._number].append(pushed)
        return True

    def _version(self, values: Array, use: Use) -> Array:
        own, sums = use.sees[use.worker], self._sums[use.block]
        for wave_start in range(use.pulled, own, self._wave):
            values = values + sums[min(wave_start + self._wave, own)]
        for spent in [p for p in sums if p <= use.pulled]:
            del sums[spent]
        return values

    def _gradients(self, versions: list[Array], minibatch: int) -> list[Array]:
        blueprint, rows = self._blueprint, self._blueprint.dealer.rows(self._number, minibatch)
        weights = named(blueprint.blocks, versions) | self.state
        totals = [np.zeros_like(version) for version in versions]
        if not len(rows):
            return totals
        inputs, targets = self._feed.batch(rows, minibatch)
        for microbatch, piece in enumerate(blueprint.pieces(self._number, minibatch)):
            context = Context((blueprint.job.train.seed, self._number, minibatch, microbatch))
            given = Values(tuple(array[piece] for array in inputs))
            outputs, tape = self._model.forward(weights, given, context)
            _, errors = blueprint.model.loss(
                outputs, targets[piece], len(rows) / self._scale.of(minibatch)
            )
            parts = [np.empty_like(version) for version in versions]
            views = named(blueprint.blocks, parts)
            self._model.backward(tape, errors, lambda fill, views=views: fill(views), context)  # type: ignore[misc]
            for total, part in zip(totals, parts, strict=True):
                total += part
        return totals
