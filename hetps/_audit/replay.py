"""Recomputes a run in one process, from nothing but its job, its data and its record.

There is no pipeline, server or rule here: each minibatch runs through the whole model on the sum
of the updates that the record names. Sums are taken in the run's order. Training magnifies any
difference in rounding, so only the very same arithmetic can vouch for a long run.
"""

from collections import Counter, deque

import numpy as np

from hetps._audit.history import History
from hetps._data.samples import Samples
from hetps._devices import Array
from hetps._layout import Block, named
from hetps._nn.loss import cross_entropy
from hetps._nn.model import Context
from hetps._record import Use
from hetps._runtime.blueprint import Blueprint
from hetps._server.links import sum_among
from hetps._transport.simulated import Simulation


class ImpossibleOrder(Exception):
    """Minibatches saw each other's updates, so none can have been first."""


def replay(blueprint: Blueprint, samples: Samples, history: History) -> dict[str, Array]:
    """The final weights. The history must have passed its checks."""
    weights = [_GlobalWeights(blueprint, block, history) for block in blueprint.blocks]
    workers = [_Worker(blueprint, samples, history, n) for n in range(len(history.totals))]
    while busy := [worker for worker in workers if worker.uses]:
        if not sum(worker.try_next(weights) for worker in busy):
            use = busy[0].uses[0]
            raise ImpossibleOrder(
                f"minibatch {use.minibatch} of worker {use.worker} saw updates that were "
                "made after its own"
            )
    for block in weights:
        block.reach(tuple(history.totals))
    return named(blueprint.blocks, (block.values for block in weights))


class _GlobalWeights:
    """One block, passing through its recorded states as their updates become known."""

    def __init__(self, blueprint: Blueprint, block: Block, history: History) -> None:
        self._blueprint, self._optimizer = blueprint, blueprint.optimizer()
        holder = history.header.blocks[block.index].holders[0]
        self._additions = deque(history.additions[block.index, holder])
        self._wanted = Counter(
            history.snapshot_of(use) for use in history.forward if use.block == block.index
        )
        self.values, self._sees = blueprint.starting_weights(block), [0] * len(history.totals)
        self._snapshots = {tuple(self._sees): self.values}
        self._gradients: list[Array] = []
        self.pushes: list[deque[Array]] = [deque() for _ in history.totals]

    def reach(self, state: tuple[int, ...]) -> bool:
        while state not in self._snapshots and self._additions:
            addition = self._additions[0]
            if not all(self.pushes[worker] for worker in addition.workers):
                break
            for worker in self._additions.popleft().workers:
                self._add(self.pushes[worker].popleft(), addition.last)
                self._sees[worker] = addition.last
            if self._wanted[tuple(self._sees)]:
                self._snapshots[tuple(self._sees)] = self.values
        return state in self._snapshots

    def take(self, state: tuple[int, ...]) -> Array:
        self._wanted[state] -= 1
        return self._snapshots[state] if self._wanted[state] else self._snapshots.pop(state)

    def _add(self, push: Array, round_: int) -> None:
        if not self._blueprint.rule.combined:
            self.values = self.values + push
            return
        gradients = self._gradients
        gradients.append(push)
        if len(gradients) == len(self._sees):
            if self._blueprint.servers:
                for gradient in gradients[1:]:
                    gradients[0] += gradient
            else:
                ranks = range(len(gradients))
                Simulation(len(ranks)).run(lambda r: sum_among(r, ranks, gradients[r.rank], 0))
            self.values = self.values + self._optimizer.step(gradients[0], self.values, round_)
            gradients.clear()


class _Worker:
    def __init__(
        self, blueprint: Blueprint, samples: Samples, history: History, number: int
    ) -> None:
        self._blueprint, self._samples, self._history = blueprint, samples, history
        self._number, self._wave = number, history.header.rule.wave
        self._model = blueprint.model.stage(range(len(blueprint.model.layers)))
        self._optimizers = [blueprint.optimizer() for _ in blueprint.blocks]
        self._sums: list[dict[int, Array]] = [{} for _ in blueprint.blocks]
        """Per block and minibatch: its update plus the earlier ones of its wave."""
        self.uses = deque(use for use in history.forward if use.worker == number)

    def try_next(self, weights: list[_GlobalWeights]) -> bool:
        states = [self._history.snapshot_of(self.uses[block]) for block in range(len(weights))]
        if not all(block.reach(state) for block, state in zip(weights, states, strict=True)):
            return False
        minibatch = self.uses[0].minibatch
        versions = [
            self._version(block.take(state), self.uses.popleft())
            for block, state in zip(weights, states, strict=True)
        ]
        for block, gradient in enumerate(self._gradients(versions, minibatch)):
            optimizer, sums = self._optimizers[block], self._sums[block]
            update = self._blueprint.contribution(
                optimizer, gradient, versions[block], self._number, minibatch
            )
            starts_wave = (minibatch - 1) % self._wave == 0
            sums[minibatch] = update if starts_wave else sums[minibatch - 1] + update
            if minibatch % self._wave == 0 or not self.uses:
                weights[block].pushes[self._number].append(sums[minibatch])
        return True

    def _version(self, values: Array, use: Use) -> Array:
        own, sums = use.sees[use.worker], self._sums[use.block]
        for wave_start in range(use.pulled, own, self._wave):
            values = values + sums[min(wave_start + self._wave, own)]
        for spent in [p for p in sums if p <= use.pulled]:
            del sums[spent]
        return values

    def _gradients(self, versions: list[Array], minibatch: int) -> list[Array]:
        blueprint, samples = self._blueprint, self._samples
        weights, rows = (
            named(blueprint.blocks, versions),
            blueprint.dealer.rows(self._number, minibatch),
        )
        totals = [np.zeros_like(version) for version in versions]
        for microbatch, piece in enumerate(blueprint.pieces(self._number, minibatch)):
            context = Context((blueprint.job.train.seed, self._number, minibatch, microbatch))
            inputs = samples.inputs(rows[piece], blueprint.model.dtype)
            (scores,), tape = self._model.forward(weights, (inputs,), context)
            _, error = cross_entropy(scores, samples.y[rows[piece]], len(rows))
            parts = [np.empty_like(version) for version in versions]
            self._model.backward(tape, (error,), named(blueprint.blocks, parts), context)
            for total, part in zip(totals, parts, strict=True):
                total += part
        return totals
