"""Fits a model to a grouping: the order of each worker's devices, its cuts and its batch size."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, permutations
from operator import add
from typing import NamedTuple

import numpy as np

from hetps._costmodel.partitioner import MOST_PLACES
from hetps._costmodel.pipeline import PipelineCostModel
from hetps._costmodel.topology import Placement, Topology, devices_in
from hetps._costmodel.workload import StageWorkload
from hetps._model.costs import OpCost
from hetps._planner.groupings import DeviceGroup, Grouping

_MOST_ORDERS = 120
_SPLIT_WORK = 12  # The work for one layer of a split stage, where a plain stage takes 1.


class Fit(NamedTuple):
    """One worker of a candidate: its stages, batch size and cuts, and what they cost."""

    pipeline: PipelineCostModel
    """Its own, or that of a worker on other hosts that are alike."""
    placements: DeviceGroup
    batch_size: int
    cuts: tuple[int, ...]
    computing: list[float]
    """For each part, the seconds of a minibatch."""
    needs: list[float]
    """For each stage, its peak bytes."""
    short: float
    """The bytes that its devices lack."""
    period: float
    """Seconds from one minibatch to the next, if no other worker holds it up."""
    latency: float
    """Seconds from a minibatch's start to its update."""


class Fitter:
    """Fits the model to workers. It caches each fit, and reuses it for workers that are alike."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._known: dict[object, tuple[tuple[int, ...], Fit] | None] = {}
        self._classes = {
            name: name if topology.has_links(name) else repr((h.inside, h.network, h.cores))
            for name, h in topology.hosts.items()
        }
        """For each host, a key that is the same for interchangeable hosts."""
        self._speeds: dict[object, float] = {}
        self.work = 0.0
        """A count of the work so far. The search is limited by it, not by a clock, to repeat."""

    def speed(self, placement: Placement, samples: int = 32) -> float:
        """Samples a second through the whole model, if it fitted."""
        if placement.helpers:
            return sum(map(self.speed, placement.members))
        if (key := placement[1:3]) not in self._speeds:
            whole = OpCost(("forward", "backward"), range(len(self._topology.profile)), samples)
            seconds = placement.slowdown * self._topology.costs_of(placement).seconds(whole)
            self._speeds[key] = samples / max(seconds, 1e-12)
        return self._speeds[key]

    def shape(self, group: DeviceGroup) -> tuple[DeviceGroup, tuple[object, ...]]:
        """The group with its roomiest hosts first, and a key that is equal for like groups."""

        def room(placement: Placement) -> tuple[float, float, str]:
            memory = self._topology.costs_of(placement).kind.memory or math.inf
            return -memory, -self.speed(placement), placement.kind or ""

        by_room = sorted(group, key=room)
        names = dict.fromkeys(device.host for device in devices_in(by_room))
        hosts = {host: number for number, host in enumerate(names)}
        ordered = tuple(sorted(by_room, key=lambda placement: hosts[placement.host]))
        return ordered, tuple(
            tuple((hosts[s.host], self._classes[s.host], s.kind) for s in stage.members)
            for stage in ordered
        )

    def fit_all(
        self, grouping: Grouping, workload: StageWorkload, samples: int, thorough: bool = False
    ) -> list[Fit] | None:
        """Shares a round's `samples` so that the workers take equally long, within their memory."""
        speeds = [sum(map(self.speed, group)) for group in grouping]
        caps, tries = [samples] * len(grouping), []
        for _ in range(5 if thorough else 3):
            sizes = shares(samples, speeds, caps)
            fits = [*map(partial(self.fit, workload=workload, thorough=thorough), grouping, sizes)]
            if None in fits:
                return None
            tries.append(found := [fit for fit in fits if fit])
            speeds = [fit.batch_size / fit.period for fit in found]
            caps = [_cap(fit) if fit.short else cap for fit, cap in zip(found, caps, strict=True)]
            slowest = max(fit.period for fit in found)
            even = slowest < (1.005 if thorough else 1.05) * samples / sum(speeds)
            if sum(caps) < samples or min(caps) < 1 or (even and not any(f.short for f in found)):
                break
        return min(tries, key=lambda t: (sum(f.short for f in t), max(f.period for f in t)))

    def fit(
        self, group: DeviceGroup, batch_size: int, workload: StageWorkload, thorough: bool
    ) -> Fit | None:
        """None if the model cannot be cut for it. If `thorough`, it tries orders of the devices."""
        (group, shape), layers = self.shape(group), len(self._topology.profile)
        if (key := (shape, batch_size, workload, thorough)) not in self._known:
            orders = list(_orders(group)) if thorough else [tuple(range(len(group)))]
            options = {
                o: PipelineCostModel(self._topology, [group[n] for n in o], workload, batch_size)
                for o in orders
            }
            order = min(orders, key=lambda o: options[o].slowest())
            pipeline = options[order]
            cuts = pipeline.cuts()
            cuts = pipeline.leanest_cuts() if cuts is None else cuts
            self._known[key] = None if cuts is None else (order, _assess(pipeline, cuts))
            self.work += _SPLIT_WORK * layers * sum(bool(stage.helpers) for stage in group)
            places = min(layers, 2 * MOST_PLACES)
            self.work += (len(orders) + 1) * pipeline.parts * (1 + places**2 / 5e3)
        if not (known := self._known[key]):
            return None
        return known[1]._replace(placements=tuple(group[n] for n in known[0]))


def _cap(fit: Fit) -> int:
    """The largest batch that a fit's cuts have room for. Memory grows about linearly with it."""
    smallest = PipelineCostModel(fit.pipeline.topology, fit.placements, fit.pipeline.workload, 1)
    least, rooms = np.array(smallest.needs(fit.cuts)), np.array(smallest.rooms)
    share = ((rooms - least) / np.maximum(fit.needs - least, 1)).min()
    pieces = smallest.workload.pipeline.microbatches
    return 0 if share < 0 else pieces * int(1 + share * (-(-fit.batch_size // pieces) - 1))


def _orders(group: DeviceGroup) -> Iterator[tuple[int, ...]]:
    """Every order that differs; if those are too many, of the runs of like devices; or a few."""
    places = range(len(group))
    runs = [tuple(run) for _, run in groupby(places, group.__getitem__)]
    for units in ([(n,) for n in places], runs):
        if math.factorial(min(len(units), 20)) <= _MOST_ORDERS:
            orders = (sum(order, ()) for order in permutations(units))
            yield from {tuple(group[n] for n in order): order for order in orders}.values()
            return
    yield from (tuple(places), tuple(reversed(places)))


def _assess(pipeline: PipelineCostModel, cuts: tuple[int, ...]) -> Fit:
    """Estimates a worker's speed and memory under these cuts."""
    stages, batch_size, needs = pipeline.placements, pipeline.batch_size, pipeline.needs(cuts)
    computing = pipeline.by_part(pipeline.computing, cuts)
    busiest = max(pipeline.by_stage(computing))
    trip = sum(map(add, computing, pipeline.by_part(pipeline.receiving, cuts)))
    # So many minibatches, or micro-batches, are on their way round at once.
    schedule, abreast = pipeline.workload.pipeline, math.inf
    if not schedule.holds_all_activations:
        abreast = schedule.in_flight if schedule.traits.dynamic else pipeline.parts
    period, latency = max(busiest, trip / abreast), trip
    if schedule.traits.cuts_minibatch:
        idle = (trip - period) / min(schedule.microbatches, batch_size)
        is_filled = schedule.flushes and schedule.microbatches >= len(stages)
        latency = period + idle * (schedule.bubble if is_filled else 1)
        period = latency if schedule.flushes else period
    short = sum(max(0, need - room) for need, room in zip(needs, pipeline.rooms, strict=True))
    return Fit(pipeline, stages, batch_size, cuts, computing, needs, short, period, latency)


def shares(samples: int, speeds: Sequence[float], caps: Sequence[int]) -> list[int]:
    """Divides `samples` into batches from 1 up to the caps, so that the slowest ends soonest."""
    speed, cap = np.array(speeds), np.array(caps)
    early, late = 0.0, (samples + 1) / speed.min()
    for _ in range(40):
        middle = (early + late) / 2
        enough = np.clip(np.floor(middle * speed), 1, cap).sum() >= samples
        early, late = (early, middle) if enough else (middle, late)
    sizes = np.clip(np.floor(late * speed), 1, cap).astype(int)
    for _ in range(sizes.sum() - samples):
        sizes[-1 - np.where(sizes > 1, sizes / speed, 0)[::-1].argmax()] -= 1
    return [int(size) for size in sizes]
